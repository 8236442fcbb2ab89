"""Keeps a fingerprint of each leaf of each sample. Padding is found, and left out of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from pipeline_checks.loaders.fingerprint import Rows, UnreadableError, combine, fingerprints
from pipeline_checks.recording.epochs import ALL_LEAVES, Leaf, Padding
from pipeline_checks.recording.layout import Path
from pipeline_checks.recording.summaries.base import Buffer, Chunk, Observer

LONG_RECORDING = 1_000_000
"""Past this many samples, a check that only needs ids keeps one fingerprint for all the leaves."""


def _bits(array: np.ndarray, left: bool) -> np.ndarray:
    bits = array.view(f"i{array.itemsize}")
    return bits[:, ::-1] if left else bits


def evidence(groups: list[Rows], left: bool) -> Counter[int]:
    """For each value, the number of samples that end (or begin) with a run of it."""
    found: Counter[int] = Counter()
    for array in groups:
        if not isinstance(array, np.ndarray) or array.ndim < 2 or array.itemsize > 8:
            continue
        if not array.size or (left and array.ndim > 2):
            continue
        bits = _bits(array, left)
        corner = bits[(slice(None), *[slice(-1, None)] * (bits.ndim - 1))]
        inner = tuple(range(1, bits.ndim))
        padded = np.zeros(len(bits), bool)
        for axis in inner:
            if bits.shape[axis] > 2:
                padded |= (bits[(*[slice(None)] * axis, slice(-2, None))] == corner).all(inner)
        if padded.any():
            padded[padded] = (bits[padded] != corner[padded]).any(inner)  # blank is not padded
            found.update(corner.ravel()[padded].tolist())
    return found


def pads_on_the_left(groups: list[Rows]) -> bool:
    """Whether these are tokens with runs at the start and none to speak of at the end."""
    if not all(isinstance(g, np.ndarray) and g.dtype.kind in "iu" and g.size for g in groups):
        return False
    left = max(evidence(groups, True).values(), default=0)
    right = max(evidence(groups, False).values(), default=0)
    return left >= 2 and right <= left / 5 and any(np.ptp(group) > 1 for group in groups)


def guess(groups: list[Rows], left: bool, varies: bool) -> Padding | None:
    if not (found := evidence(groups, left)):
        return None
    bits, votes = found.most_common(1)[0]
    if not varies and votes < max(2, sum(map(len, groups)) / 20):
        return None
    # Segment ids end in ones where there is no padding, and may outvote it.
    return Padding(left, 0 if found[0] >= votes / 10 else bits)


def unpadded(rows: Rows, padding: Padding) -> np.ndarray:
    """The fingerprints that `rows` would have without their padding."""
    if not isinstance(rows, np.ndarray):
        each = [unpadded(r[None] if isinstance(r, np.ndarray) else [], padding) for r in rows]
        known = all(map(len, each)) and each
        return np.concatenate(each) if known else fingerprints(rows)
    if rows.ndim < 2 or not rows.size:
        return fingerprints(rows)
    real, inner = _bits(rows, padding.left) != padding.bits, range(1, rows.ndim)
    ends = []
    for axis in inner:
        used = real.any(tuple(other for other in inner if other != axis))
        ends.append(np.where(used.any(1), used.shape[1] - used[:, ::-1].argmax(1), 0))
    result = np.empty(len(rows), np.uint64)
    shapes, group = np.unique(np.stack(ends, 1), axis=0, return_inverse=True)
    for number, shape in enumerate(shapes.tolist()):
        chosen = np.flatnonzero(group.ravel() == number)
        crop = [slice(end) for end in shape]
        if padding.left:
            crop[0] = slice(rows.shape[1] - shape[0], None)
        result[chosen] = fingerprints(rows[(slice(None), *crop)][chosen])
    return result


class _OfLeaf:
    """Whether padding depends on the batch may only show later, so both readings are kept."""

    def __init__(self, leaf: Leaf, given: Padding | None, settled: bool) -> None:
        self.leaf, self._padding, self._given = leaf, given, given
        self._settled = settled or given is not None
        """No padding is looked for any more."""
        self.plain: list[Buffer] = []
        self.unpadded: dict[int, Buffer] = {}

    def look_for_padding(self, groups: list[Rows], left: bool) -> None:
        if not self._settled and (found := guess(groups, left, None in self.leaf.shape)):
            trivial = found == (False, 0) and len(self.leaf.shape) == 1
            self._padding, self._settled = None if trivial else found, True

    def settle(self) -> None:
        """Keep to one reading from here on."""
        self._padding = self._given = self._padding_in_use()
        self._settled = True

    def _padding_in_use(self) -> Padding | None:
        return self._padding if None in self.leaf.shape else self._given

    def hash(self, rows: Rows, is_padded: bool = True) -> np.ndarray:
        try:
            pad = self._padding if is_padded else None
            return unpadded(rows, pad) if pad else fingerprints(rows)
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
        self.plain[epoch].extend(self.hash(rows, is_padded=False))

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
            self._left = any(map(pads_on_the_left, chunk.rows.values()))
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
