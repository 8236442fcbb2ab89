"""Keeps a fingerprint of each leaf of each sample, with any padding left out."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pipeline_checks.adapters.fingerprint import Rows, UnreadableError, combine, fingerprints
from pipeline_checks.recording import padding
from pipeline_checks.recording.data import ALL_LEAVES, Leaf
from pipeline_checks.recording.layout import Path
from pipeline_checks.recording.observers.base import Buffer, Chunk, Observer
from pipeline_checks.recording.padding import Padding

LONG_RECORDING = 1_000_000
"""Past this many samples, a check that only needs ids keeps one fingerprint for all the leaves."""


class _OfLeaf:
    """Whether padding depends on the batch may only show later, so both readings are kept."""

    def __init__(self, leaf: Leaf, given: Padding | None, settled: bool) -> None:
        self.leaf, self._padding, self._given = leaf, given, given
        self._settled = settled or given is not None
        """No padding is looked for any more."""
        self.plain: list[Buffer] = []
        self.unpadded: dict[int, Buffer] = {}

    def look_for_padding(self, groups: list[Rows], left: bool) -> None:
        if not self._settled and (found := padding.guess(groups, left, None in self.leaf.shape)):
            trivial = found == (False, 0) and len(self.leaf.shape) == 1
            self._padding, self._settled = None if trivial else found, True

    def settle(self) -> None:
        """Keep to one reading from here on."""
        self._padding = self._given = self._padding_in_use()
        self._settled = True

    def _padding_in_use(self) -> Padding | None:
        return self._padding if None in self.leaf.shape else self._given

    def hash(self, rows: Rows, unpadded: bool = True) -> np.ndarray:
        try:
            pad = self._padding if unpadded else None
            return padding.unpadded(rows, pad) if pad else fingerprints(rows)
        except UnreadableError as error:
            raise TypeError(
                f"{self.leaf.name} holds a {error}, whose content cannot be read; pass a pipeline "
                "that gives arrays, text or objects that can be pickled."
            ) from None

    def add(self, rows: Rows) -> None:
        epoch = len(self.plain) - 1
        if self._padding and isinstance(rows, np.ndarray) and epoch not in self.unpadded:
            self.unpadded[epoch] = Buffer(np.uint64)
            self.unpadded[epoch].extend(self.plain[epoch].array())
        if epoch in self.unpadded:
            self.unpadded[epoch].extend(self.hash(rows))
        self.plain[epoch].extend(self.hash(rows, unpadded=False))

    def of(self, epoch: int) -> np.ndarray:
        self.leaf.padding = self._padding_in_use()
        unpadded = self.unpadded.get(epoch) if self.leaf.padding else None
        return (self.plain[epoch] if unpadded is None else unpadded).array()


class Fingerprints(Observer):
    """`rigid` says that no padding depends on the batch, and `may_fold` allows one column."""

    def __init__(
        self,
        leaves: list[Leaf],
        paddings: Mapping[Path, Padding | None],
        rigid: bool,
        may_fold: bool,
    ) -> None:
        self._leaves = {leaf.path: _OfLeaf(leaf, paddings.get(leaf.path), rigid) for leaf in leaves}
        self._left: bool | None = False if rigid else None
        self._may_fold, self._samples = may_fold, 0
        self._folded: list[Buffer] | None = None

    def begin_epoch(self) -> None:
        if self._folded is not None:
            self._folded.append(Buffer(np.uint64))
        for each in self._leaves.values():
            each.plain.append(Buffer(np.uint64))

    def leave_out(self, paths: list[Path]) -> None:
        for path in paths:
            del self._leaves[path]

    def see_chunk(self, chunk: Chunk) -> None:
        if self._left is None:
            self._left = any(map(padding.pads_on_the_left, chunk.rows.values()))
        self._leaves = {path: each for path, each in self._leaves.items() if path in chunk.rows}
        if self._folded is not None:
            hashes = (
                np.concatenate([self._leaves[path].hash(rows) for rows in chunk.rows[path]])
                for path in sorted(chunk.rows, key=repr)
            )
            self._folded[-1].extend(combine(hashes))
            return
        for path, each in self._leaves.items():
            each.look_for_padding(chunk.rows[path], self._left and len(each.leaf.shape) == 1)
            for rows in chunk.rows[path]:
                each.add(rows)
        self._samples += int(chunk.sizes.sum())
        if self._may_fold and self._leaves and self._samples > LONG_RECORDING:
            self._fold(chunk.first.epoch)

    def _fold(self, epochs: int) -> None:
        leaves = [self._leaves[path] for path in sorted(self._leaves, key=repr)]
        for each in leaves:
            each.settle()
        self._folded = [Buffer(np.uint64) for _ in range(epochs)]
        for number, buffer in enumerate(self._folded):
            buffer.extend(combine(each.of(number) for each in leaves))
        for each in leaves:
            each.plain, each.unpadded = [], {}

    def of(self, epoch: int) -> dict[Path, np.ndarray]:
        if self._folded is not None:
            return {ALL_LEAVES: self._folded[epoch].array()}
        return {path: each.of(epoch) for path, each in self._leaves.items()}
