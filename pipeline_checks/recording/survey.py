"""Notes what each leaf of each batch looks like: its shape, type and device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline_checks.findings import Finding
from pipeline_checks.loaders.base import Tensor
from pipeline_checks.recording.columns import dtype_of
from pipeline_checks.recording.data import Leaf, Place
from pipeline_checks.recording.fingerprint import Rows, as_array, as_rows
from pipeline_checks.recording.layout import NOTHING, Path, name_of
from pipeline_checks.recording.values import summarise
from pipeline_checks.recording.watchers import digest

Shape = tuple[int | None, ...]


def _shape_of(rows: list[Any]) -> Shape:
    arrays = [row for row in rows if isinstance(row, np.ndarray)]
    shapes = {row.shape for row in arrays if row.size} or {(None,) for _ in arrays}
    return (len(rows), *(a if set(b) <= {a} else None for a, *b in zip(*shapes)))


class Survey:
    """Keeps `leaves` up to date. `constants` asks for the values of those with no batch axis."""

    def __init__(self, axes: Mapping[Path, int | None], constants: bool) -> None:
        self.leaves = {path: Leaf(path, axis) for path, axis in axes.items()}
        self.oddities: dict[Path, Finding] = {}
        self._constants = constants
        self._seen_shapes: set[tuple[Any, ...]] = set()
        self._digests: dict[Path, bytes] = {}

    def see(
        self, found: Mapping[Path, Tensor], sizes: list[int], at: Place, wanted: Mapping[Path, Any]
    ) -> dict[Path, Rows]:
        """Take the leaves of consecutive batches, and give the rows of those `wanted`."""
        for path in found.keys() ^ self.leaves.keys():
            what = f"the batch has {'gained' if path in found else 'lost'} {name_of(path)}"
            self._odd(path, at, what, "give every batch the same fields.")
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
                what = f"{leaf.name} has shape {shape} in a batch of {size:,} samples"
                self._odd(path, at, what, "cut every field of a batch with the same indices.")
            elif path in wanted:
                rows[path], shape = self._rows(leaf, tensor, at)
            if len(sizes) == 1:
                self._see_shape(leaf, shape, at)
            else:
                for each in dict.fromkeys(sizes):
                    later = Place(at.epoch, at.step + sizes.index(each))
                    self._see_shape(leaf, (each, *shape[1:]), later)
        return {path: rows[path] if path in rows else [None] * size for path in wanted}

    @staticmethod
    def _rows(leaf: Leaf, tensor: Tensor, at: Place) -> tuple[Rows, Shape]:
        rows, shape = as_rows(tensor.values()), tensor.shape
        if not isinstance(rows, np.ndarray):
            shape = shape if len(shape) > 1 else _shape_of(rows)
        elif leaf.axis:
            rows = np.moveaxis(rows, leaf.axis, 0)
        if dtype := dtype_of(rows):
            leaf.dtypes.setdefault(dtype, at)
        return rows, shape

    def _odd(self, path: Path, at: Place, what: str, fix: str) -> None:
        finding = Finding("bad-shape", f"at {at}, {what}.", fix, epoch=at.epoch, step=at.step)
        self.oddities.setdefault(path, finding)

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
