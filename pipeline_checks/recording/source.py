"""The raw arrays that a pipeline should deliver, fingerprinted as its batches were."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline_checks.loaders.base import Tensor
from pipeline_checks.recording.columns import Buffer
from pipeline_checks.recording.data import ALL_LEAVES, Leaf, Recording
from pipeline_checks.recording.fingerprint import (
    Rows,
    as_rows,
    combine,
    fingerprints,
    key_fingerprints,
)
from pipeline_checks.recording.layout import Layout, Path, name_of
from pipeline_checks.recording.padding import unpadded

_CHUNK_ROWS = 1 << 16
_CHUNK_VALUES = 1 << 21


def _as_delivered(rows: Rows, leaf: Leaf) -> Rows:
    """Frameworks narrow floats and integers, and add or drop an axis of one, on their own."""
    if not isinstance(rows, np.ndarray):
        return [_as_delivered(r[None], leaf)[0] if isinstance(r, np.ndarray) else r for r in rows]
    if leaf.numeric and rows.dtype.name != leaf.dtype:
        with np.errstate(all="ignore"):
            cast = rows.astype(leaf.dtype)
        rows = cast if leaf.real or np.array_equal(cast, rows) else rows
    fixed = [length for length in leaf.shape if length is not None]
    if len(fixed) == len(leaf.shape) and math.prod(rows.shape[1:]) == math.prod(fixed):
        return rows.reshape(len(rows), *fixed)
    return rows


def _cut(leaf: Tensor, part: slice) -> Tensor:
    rows = leaf.values()[part]
    return Tensor((len(rows), *leaf.shape[1:]), leaf.device, lambda: rows)


class Source:
    def __init__(self, arrays: Any, part: slice | None = None) -> None:
        self._arrays = arrays
        if isinstance(arrays, range):
            self._arrays = np.arange(arrays.start, arrays.stop, arrays.step)
        try:
            layout = Layout(self._arrays, batched=True)
        except ValueError:
            raise TypeError(
                f"source is a {type(arrays).__name__}; pass the raw arrays, such as (x, y)."
            ) from None
        leaves = layout.leaves(self._arrays)
        self.size = layout.count(leaves)
        self.leaves = {path: leaf for path, leaf in leaves.items() if layout.axes[path] == 0}
        lengths = {name_of(path): leaf.shape[0] for path, leaf in leaves.items() if leaf.shape}
        if not self.size or (isinstance(arrays, tuple) and len(set(lengths.values())) > 1):
            raise ValueError(
                f"source has {' and '.join(f'{n:,}' for n in lengths.values())} rows; pass arrays "
                "that all have one row per sample."
            )
        self._part, self._all = part or slice(None), self.size
        if part is not None:
            self.leaves = {path: _cut(leaf, part) for path, leaf in self.leaves.items()}
            self.size = layout.count(self.leaves)
        self._known: dict[Any, np.ndarray] = {}

    def _fits(self, path: Path, leaf: Leaf) -> bool:
        rows = as_rows(self.leaves[path].values()[:1])
        if not isinstance(rows, np.ndarray):
            return not leaf.numeric or isinstance(rows[0], np.ndarray)
        if None in leaf.shape or not leaf.numeric:
            return leaf.numeric and rows.ndim > 1
        padded = rows.ndim - 1 == len(leaf.shape) > 0
        return padded or rows.size == math.prod(length or 0 for length in leaf.shape)

    def match(self, recording: Recording) -> dict[Path, Path]:
        """The source's leaf for each delivered one that has one. Empty if they do not tally."""
        delivered = [leaf for leaf in recording.leaves.values() if leaf.axis is not None]
        pairs: dict[Path, Path] = {}
        tests: list[Callable[[Path, Path], bool]] = [
            lambda a, b: a == b,
            lambda a, b: a[-1:] == b[-1:] and any(isinstance(part, str) for part in a[-1:]),
            lambda a, b: True,
        ]
        for alike in tests:
            for path in self.leaves:
                for leaf in delivered:
                    free = leaf.path not in pairs and path not in pairs.values()
                    if free and alike(path, leaf.path) and self._fits(path, leaf):
                        pairs[leaf.path] = path
        return pairs if len(pairs) == min(len(delivered), len(self.leaves)) else {}

    def _chunks(self, leaves: dict[Path, Leaf]) -> Iterator[np.ndarray]:
        values = {path: self.leaves[path].values() for path in leaves}
        widest = max(math.prod(n or 1 for n in self.leaves[path].shape[1:]) for path in leaves)
        step = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // widest))
        for start in range(0, self.size, step):
            hashes = []
            for path, leaf in leaves.items():
                rows = _as_delivered(as_rows(values[path][start : start + step]), leaf)
                hashes.append(unpadded(rows, leaf.padding) if leaf.padding else fingerprints(rows))
            yield combine(hashes)

    def fingerprints(self, recording: Recording, paths: list[Path]) -> np.ndarray | None:
        """Each row's fingerprint over these delivered leaves, if the source has them all."""
        pairs = self.match(recording)
        if paths == [ALL_LEAVES]:
            paths = [leaf.path for leaf in recording.leaves.values() if leaf.axis is not None]
        if not paths or not pairs.keys() >= set(paths):
            return None
        leaves = {pairs[path]: recording.leaves[path] for path in sorted(paths, key=repr)}
        recipe = tuple(
            (path, leaf.dtype, leaf.shape, leaf.padding) for path, leaf in leaves.items()
        )
        if recipe not in self._known:
            buffer = Buffer(np.uint64)
            for chunk in self._chunks(leaves):
                buffer.extend(chunk)
            self._known[recipe] = buffer.array()
        return self._known[recipe]

    @property
    def numeric(self) -> bool:
        """It holds the data, or indices into it, and not the names of files."""
        firsts = (as_rows(leaf.values()[:1]) for leaf in self.leaves.values())
        return all(isinstance(first, np.ndarray) for first in firsts)

    def own_fingerprints(self) -> np.ndarray:
        """Each row's fingerprint, whatever the pipeline makes of it."""
        return combine(fingerprints(as_rows(leaf.values())) for leaf in self.leaves.values())

    def keys(self, key: Callable[[Any], Any]) -> np.ndarray | None:
        """Each row's id: `key` of the arrays, or the one array itself if it lists the ids."""
        if key not in self._known:
            only, *others = self.leaves.values()
            if not others and len(only.shape) == 1 and () in self.leaves:
                self._known[key] = fingerprints(as_rows(only.values()))
            else:
                try:
                    ids = key_fingerprints(key, self._arrays, self._all, True)
                    self._known[key] = ids[self._part]
                except (LookupError, TypeError, ValueError, AttributeError):
                    return None  # the pipeline adds the ids itself
        return self._known[key]
