"""Notes what each leaf of each batch looks like: its shape, type and device."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pipeline_checks.core.findings import Finding, finding_of
from pipeline_checks.loaders.adapter import SparseRow, Tensor
from pipeline_checks.loaders.fingerprint import Rows, as_array, as_rows
from pipeline_checks.recording.epochs import Leaf, Place
from pipeline_checks.recording.layout import NOTHING, Path, name_of
from pipeline_checks.recording.summaries.aliasing import digest
from pipeline_checks.recording.summaries.statistics import summarise

Shape = tuple[int | None, ...]


def _shape_of(rows: list[Any]) -> Shape:
    arrays = [row for row in rows if isinstance(row, np.ndarray)]
    shapes = {row.shape for row in arrays if row.size} or {(None,) for _ in arrays}
    return (len(rows), *(a if set(b) <= {a} else None for a, *b in zip(*shapes)))


@functools.cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out anew each time


def dtype_of(rows: Rows) -> str | None:
    if isinstance(rows, np.ndarray):
        return _name(rows.dtype)
    for row in rows:
        if isinstance(row, np.ndarray):
            if row.size:  # an empty list has no type of its own
                return _name(row.dtype)
        elif isinstance(row, SparseRow):
            return _name(row.values.dtype)
        elif row is not None:
            return "str" if isinstance(row, str | bytes) else "object"
    return None


class Shapes:
    """Keeps `leaves` up to date. `constants` asks for the values of those with no batch axis."""

    def __init__(self, axes: Mapping[Path, int | None], constants: bool) -> None:
        self.leaves = {path: Leaf(path, axis) for path, axis in axes.items()}
        self.faults: dict[Path, Finding] = {}
        self._constants = constants
        self._seen_shapes: set[tuple[Any, ...]] = set()
        self._digests: dict[Path, bytes] = {}

    def see(
        self, found: Mapping[Path, Tensor], sizes: list[int], at: Place, wanted: Collection[Path]
    ) -> dict[Path, Rows]:
        """Take the leaves of consecutive batches, and give the rows of those `wanted`."""
        for path in found.keys() ^ self.leaves.keys():
            what = f"the batch has {'gained' if path in found else 'lost'} {name_of(path)}"
            self._fault(path, at, what, "give every batch the same fields.")
        size, rows = sum(sizes), {}
        for path, leaf in self.leaves.items():
            if (tensor := found.get(path, NOTHING)) is NOTHING:
                continue
            if tensor.device:
                leaf.devices.setdefault(tensor.device, at)
            shape = tensor.shape
            if leaf.axis is None:
                self._see_constant(leaf, tensor, at)
            elif shape[leaf.axis : leaf.axis + 1] != (size,):
                self._fault(
                    path, at, f"{leaf.name} has shape {shape} in a batch of {size:,} samples"
                )
            elif path in wanted:
                rows[path], shape = self._rows(leaf, tensor, at)
            self._see_shapes(leaf, shape, sizes, at)
        return {path: rows[path] if path in rows else [None] * size for path in wanted}

    def _see_shapes(self, leaf: Leaf, shape: Shape, sizes: list[int], at: Place) -> None:
        if len(sizes) == 1:
            self._see_shape(leaf, shape, at)
            return
        for each in dict.fromkeys(sizes):
            self._see_shape(leaf, (each, *shape[1:]), Place(at.epoch, at.step + sizes.index(each)))

    @staticmethod
    def _rows(leaf: Leaf, tensor: Tensor, at: Place) -> tuple[Rows, Shape]:
        rows, shape = as_rows(tensor.values()), tensor.shape
        if not isinstance(rows, np.ndarray):
            shape = shape if len(shape) > 1 else _shape_of(rows)
            leaf.sparse = bool(rows) and isinstance(rows[0], SparseRow)
        elif leaf.axis:
            rows = np.moveaxis(rows, leaf.axis, 0)
        if dtype := dtype_of(rows):
            leaf.dtypes.setdefault(dtype, at)
        return rows, shape

    def _fault(self, path: Path, at: Place, what: str, fix: str = "") -> None:
        finding = finding_of("bad-shape", f"at {at}, {what}.", fix, epoch=at.epoch, step=at.step)
        self.faults.setdefault(path, finding)

    def _see_shape(self, leaf: Leaf, shape: Shape, at: Place) -> None:
        if shape not in leaf.shapes:
            facts = {(leaf.path, len(shape), *axis) for axis in enumerate(shape or (None,))}
            if not facts <= self._seen_shapes:
                self._seen_shapes |= facts
                leaf.shapes[shape] = at

    def _see_constant(self, leaf: Leaf, tensor: Tensor, at: Place) -> None:
        if not self._constants:
            return
        if leaf.constant:
            leaf.constant = self._digests.setdefault(leaf.path, now := digest(tensor)) == now
        value = as_array(tensor.values())
        rows = as_rows(value[None] if isinstance(value, np.ndarray) else [value])
        leaf.dtypes.setdefault(dtype_of(rows) or "object", at)
        summarise(leaf, rows, lambda _: at, ranged=True)
