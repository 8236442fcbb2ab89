"""Generators, plain iterables, and what Python and NumPy put in a batch."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline_checks.loaders.base import Loader, Structure, Suspect, Tensor


def cannot_end(function: Any) -> bool:
    """Whether a generator, or its function, has no way to return, as after `while True`."""
    code = getattr(function, "gi_code", None) or getattr(function, "__code__", None)
    if code is None or not code.co_flags & inspect.CO_GENERATOR:
        return False
    return not {"RETURN_VALUE", "RETURN_CONST"} & {op.opname for op in dis.get_instructions(code)}


class PythonLoader(Loader):
    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self.loop = "stream" if isinstance(pipeline, Iterator) else "restart"

    def describe(self) -> Structure:
        pipeline = self.pipeline
        if isinstance(pipeline, itertools.cycle):
            replay = Suspect(
                ("frozen-shuffle", "frozen-augmentation"),
                0,
                "itertools.cycle stores the first pass and replays it.",
                "restart the loader instead: `while True: yield from loader`.",
            )
            return Structure(stages=("itertools.cycle",), suspects=(replay,), finite=False)
        if (
            isinstance(pipeline, itertools.count)
            or cannot_end(pipeline)
            or cannot_end(getattr(pipeline, "__iter__", None))
        ):
            return Structure(finite=False)
        return Structure(
            length=self.length(), finite=True if isinstance(pipeline, list | tuple) else None
        )


def loader(pipeline: Any) -> Loader:
    return PythonLoader(pipeline)


def tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, np.generic | str | bytes | type):
        return None
    if hasattr(leaf, "toarray") and hasattr(leaf, "nnz"):  # SciPy's sparse matrices
        return Tensor(leaf.shape, "cpu:0", leaf.toarray)
    if hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):
        return Tensor(tuple(np.shape(leaf)), "cpu:0", lambda: np.asarray(leaf))
    return None


def _has_axes(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def fields(batch: Any) -> dict[Any, Any] | None:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return dict(zip(batch._fields, batch))
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    # The class is asked first, since a nested tensor raises when it is asked for its shape.
    if not any(
        hasattr(type(batch), n) or hasattr(batch, n) for n in ("shape", "__array_interface__")
    ):
        public = {k: v for k, v in getattr(batch, "__dict__", {}).items() if not k.startswith("_")}
        if isinstance(batch, types.SimpleNamespace) or any(map(_has_axes, public.values())):
            return public
    return None
