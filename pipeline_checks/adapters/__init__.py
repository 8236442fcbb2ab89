"""One module per framework. A module is imported only once the user has imported its framework.

A module may define `adapter(pipeline)`, `tensor(leaf)` and `fields(batch)`; each returns None for
what is not its own. `tensor` answers for every value of a type, or for none.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pipeline_checks.adapters import python
from pipeline_checks.adapters.base import Adapter, Feed, Tensor

_MODULES = {
    "keras": "keras",
    "tensorflow": "tensorflow",
    "datasets": "huggingface",
    "torch": "torch",
    "grain": "grain",
    "jax": "jax",
    "pandas": "pandas",
    "pyarrow": "arrow",
}


@functools.cache
def _hooks(name: str, frameworks: tuple[str, ...]) -> list[Callable[[Any], Any]]:
    modules = [importlib.import_module(f"{__name__}.{_MODULES[each]}") for each in frameworks]
    return [getattr(module, name) for module in (*modules, python) if hasattr(module, name)]


def _asked(name: str) -> list[Callable[[Any], Any]]:
    return _hooks(name, tuple(filter(sys.modules.get, _MODULES)))


def _ask(name: str, value: Any) -> Any:
    return next((answer for hook in _asked(name) if (answer := hook(value)) is not None), None)


# This is asked of every leaf of every batch, so the types that are arrays are remembered.
_array_types: dict[type, Callable[[Any], Tensor | None]] = {np.ndarray: python.tensor}


def tensor_of(leaf: Any) -> Tensor | None:
    """`leaf` as a `Tensor`, if it is an array of any framework."""
    if known := _array_types.get(type(leaf)):
        return known(leaf)
    for hook in _asked("tensor"):
        if (found := hook(leaf)) is not None:
            if fields_of(leaf) is None:  # a data frame converts to an array, but has fields
                _array_types[type(leaf)] = hook
            return found
    return None


def fields_of(batch: Any) -> dict[Any, Any] | None:
    """The named parts of a mapping, dataclass, plain object, table or structured array."""
    plain_array = type(batch) in _array_types and not python.is_structured(batch)
    return None if plain_array else _ask("fields", batch)


def is_factory(pipeline: Any) -> bool:
    """Whether `pipeline` is a function that gives each epoch's batches."""
    return callable(pipeline) and (isinstance(pipeline, type) or not _iterable(pipeline))


def call_factory(factory: Callable[..., Any], epoch: int) -> Any:
    """Call `factory`, with the epoch's number (from 0) if it takes one."""
    return factory(epoch) if takes_epoch(factory) else factory()


def takes_epoch(factory: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return False
    for arguments in ((), (0,)):
        with contextlib.suppress(TypeError):
            signature.bind(*arguments)
            # An optional first parameter is more often a batch size than the epoch.
            return bool(arguments) or next(iter(signature.parameters), "") == "epoch"
    raise TypeError(
        f"The pipeline function needs the arguments {signature}; pass a function that takes "
        "nothing, or only the epoch's number."
    )


def _iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def adapter_for(pipeline: Any, made_by: Callable[..., Any] | None = None) -> Adapter:
    if isinstance(pipeline, Adapter):
        return pipeline
    from pipeline_checks.adapters.arrays import ArraysAdapter, are_arrays

    if are_arrays(pipeline):
        return ArraysAdapter(pipeline)
    data = isinstance(pipeline, str | bytes | dict) or tensor_of(pipeline) is not None
    if data or not _iterable(pipeline):
        raise TypeError(
            f"A {type(pipeline).__name__} is not a pipeline; pass what the training loop reads: a "
            "tf.data.Dataset, a DataLoader, any other iterable of batches, or a function that "
            "returns one."
        )
    adapter = _ask("adapter", pipeline)
    adapter.ours = inspect.isgeneratorfunction(made_by)
    return adapter


def handing_over(run: Callable[[Feed], Any]) -> contextlib.AbstractContextManager[None]:
    """While Python code reads, send the native reads that it makes in this thread through `run`."""
    if sys.modules.get("tensorflow") is None:
        return contextlib.nullcontext()
    from pipeline_checks.adapters.tensorflow.reading import handing_over

    return handing_over(run)
