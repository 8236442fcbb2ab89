"""Keeps a bounded, seeded choice of whole samples from the first two epochs and the latest.

Each sample has a priority, which is a hash of its id, and the lowest priorities are kept. So the
choice is uniform, and the same samples are kept in every epoch.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline_checks.loaders.adapter import SparseRow
from pipeline_checks.loaders.fingerprint import Rows, as_array, scramble, state_of
from pipeline_checks.recording.epochs import Samples
from pipeline_checks.recording.layout import Path
from pipeline_checks.recording.summaries.base import Chunk, Observer, bytes_of, joined

_FEWEST_SAMPLES = 4
_SLACK = 1.5  # more are held between thinnings, so that thinning is rare
_HIGHEST = 2**64 - 1


def _own_copy(value: Any) -> Any:
    """One sample's leaf in plain types, sharing no memory with the batch."""
    if isinstance(value, dict):
        return {key: _own_copy(as_array(part)) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_own_copy(part if isinstance(part, str) else as_array(part)) for part in value]
    if isinstance(value, SparseRow):
        return SparseRow(value.at.copy(), value.values.copy())
    if isinstance(value, np.ndarray):
        return value.copy()
    plain = isinstance(value, str | bytes | int | float | np.generic | None)
    return value if plain else _own_copy(state_of(value))


def take(rows: Rows, chosen: np.ndarray) -> Rows:
    return rows[chosen] if isinstance(rows, np.ndarray) else [rows[at] for at in chosen.tolist()]


def _as_one(pieces: list[Rows]) -> Rows:
    groups = joined(pieces)
    return groups[0] if len(groups) == 1 else [row for group in groups for row in group]


class Reservoir(Observer):
    """`expected` is about how many samples an epoch has, if that is known. It saves copying."""

    def __init__(self, most: int, most_bytes: int, expected: int | None, epochs: bool) -> None:
        self._most, self._most_bytes, self._expected = most, most_bytes, expected
        self._later_epochs = epochs
        self._capacity: int | None = None
        self._threshold = np.uint64(_HIGHEST)
        self._kept: list[Samples] = []

    def begin_epoch(self) -> None:
        if len(self._kept) > 2:
            self._kept[-1] = Samples()
        self._kept.append(Samples())
        self._values: dict[Path, list[Rows]] = {}
        self._priorities, self._positions = np.empty(0, np.uint64), np.empty(0, np.intp)
        self._bytes = 0

    def _size_up(self, chunk: Chunk, samples: int) -> int:
        each = sum(bytes_of(rows) for pieces in chunk.rows.values() for rows in pieces) / samples
        capacity = int(np.clip(self._most_bytes / max(each, 1), _FEWEST_SAMPLES, self._most))
        if self._expected and self._expected > 2 * capacity + 100:
            self._threshold = np.uint64(_HIGHEST // self._expected * (int(1.3 * capacity) + 30))
        return capacity

    def see_chunk(self, chunk: Chunk) -> None:
        samples = int(chunk.sizes.sum())
        if not samples or (len(self._kept) > 1 and not self._later_epochs):
            return
        self._capacity = self._capacity or self._size_up(chunk, samples)
        positions = np.arange(chunk.start, chunk.start + samples)
        priorities = scramble((positions if chunk.ids is None else chunk.ids).astype(np.uint64))
        # The first few are always taken, in case far fewer come than were expected.
        chosen = np.flatnonzero((priorities <= self._threshold) | (positions < _FEWEST_SAMPLES))
        if len(chosen) > self._capacity:
            chosen = np.sort(chosen[np.argsort(priorities[chosen])[: self._capacity]])
        if not len(chosen):
            return
        for path, pieces in chunk.rows.items():
            self._take(self._values.setdefault(path, []), pieces, chosen)
        self._priorities = np.r_[self._priorities, priorities[chosen]]
        self._positions = np.r_[self._positions, positions[chosen]]
        if max(len(self._positions) / self._capacity, self._bytes / self._most_bytes) > _SLACK:
            self._thin()

    def _take(
        self, kept: list[Rows], pieces: list[Rows], chosen: np.ndarray, is_ours: bool = False
    ) -> None:
        start = 0
        for rows in pieces:
            inside = chosen[chosen.searchsorted(start) : chosen.searchsorted(start + len(rows))]
            if len(inside):
                part = rows if is_ours and len(inside) == len(rows) else take(rows, inside - start)
                kept.append(part if isinstance(part, np.ndarray) else list(map(_own_copy, part)))
                self._bytes += bytes_of(kept[-1])
            start += len(rows)

    def _thin(self) -> None:
        held = len(self._positions)
        fitting = int(held * self._most_bytes / max(self._bytes, 1))
        keep = max(min(self._capacity or 0, fitting), _FEWEST_SAMPLES)
        if held <= keep:
            return
        chosen = np.sort(np.argsort(self._priorities, kind="stable")[:keep])
        self._bytes = 0
        for path, pieces in self._values.items():
            self._values[path] = []
            self._take(self._values[path], pieces, chosen, is_ours=True)
        self._priorities, self._positions = self._priorities[chosen], self._positions[chosen]
        self._threshold = min(self._threshold, self._priorities.max())

    def end_epoch(self) -> None:
        self._thin()
        self._kept[-1] = self.so_far()
        self._values = {}

    def so_far(self) -> Samples:
        return Samples(self._positions, {p: _as_one(rows) for p, rows in self._values.items()})

    def of(self, epoch: int) -> Samples:
        return self._kept[epoch]
