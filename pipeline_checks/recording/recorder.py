"""Takes batches as they come, and builds a recording's epochs and leaves from them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from pipeline_checks.findings import Finding
from pipeline_checks.loaders.base import Bundle, Structure
from pipeline_checks.recording import padding
from pipeline_checks.recording.columns import Buffer, ColumnBuilder
from pipeline_checks.recording.data import ALL_LEAVES, Column, Epoch, Leaf, Place, step_of
from pipeline_checks.recording.fingerprint import (
    Rows,
    combine,
    fingerprints,
    key_fingerprints,
)
from pipeline_checks.recording.layout import Layout, Path
from pipeline_checks.recording.padding import Padding
from pipeline_checks.recording.survey import Survey
from pipeline_checks.recording.values import summarise
from pipeline_checks.recording.watchers import AliasWatcher

Detail = Literal["count", "identity", "values", "ranges"]
"""Sizes, shapes and devices; also what tells samples apart; also their values; also their range."""

LONG_RECORDING = 1_000_000
_GROUP_BYTES = 1 << 19
_GROUP_SAMPLES = 8192


def _joined(pieces: list[Rows]) -> list[Rows]:
    """Neighbouring pieces of one shape and type as one array."""

    def form(rows: Rows) -> Any:
        return (rows.shape[1:], rows.dtype) if isinstance(rows, np.ndarray) else None

    groups: list[Rows] = []
    for dense, run in itertools.groupby(pieces, form):
        parts = list(run)
        if len(parts) == 1:
            groups.append(parts[0])
        else:
            groups.append(np.concatenate(parts) if dense else [r for part in parts for r in part])
    return groups


class Recorder:
    """Small batches are copied into a group and reduced together; large ones in place."""

    def __init__(
        self,
        detail: Detail,
        key: Callable[[Any], Any] | None,
        batched: bool | None,
        paddings: Mapping[Path, Padding | None],
        optional_key: bool = False,
    ) -> None:
        self._optional_key = optional_key
        self._detail, self._key, self._batched, self._paddings = detail, key, batched, paddings
        self._valued = detail in ("values", "ranges")
        self.structure = Structure()
        self.layout: Layout | None = None
        self._survey = Survey({}, False)
        self.steps = self.samples = self._total = 0
        self._epochs: list[Epoch] = []
        self._builders: dict[Path, ColumnBuilder] = {}
        self._folded: list[Buffer] | None = None
        self._aliases: AliasWatcher | None = None
        self._waiting: dict[Path, list[Rows]] = {}
        self._waiting_sizes: list[int] = []
        self._waiting_bytes = self._waiting_samples = 0
        self._left = False

    @property
    def leaves(self) -> dict[Path, Leaf]:
        return self._survey.leaves

    @property
    def bundles_welcome(self) -> bool:
        batched = self.structure.batched if self._batched is None else self._batched
        return self._key is None and bool(batched)

    def begin_epoch(self) -> None:
        self.steps = self.samples = 0
        self._sizes, self._keys = Buffer(np.uint32), Buffer(np.uint64)
        self._reduced_steps = 0
        if self._folded is not None:
            self._folded.append(Buffer(np.uint64))
        for builder in self._builders.values():
            builder.begin_epoch()

    def _start(self, batch: Any, native: bool) -> Layout:
        self.layout = Layout(batch, self.structure, self._batched)
        if self._key is not None and self._optional_key:
            try:
                key_fingerprints(
                    self._key, batch, self.layout.size(batch), bool(self.layout.batched)
                )
            except (LookupError, TypeError, ValueError, AttributeError):
                self._key = None
        self._survey = Survey(self.layout.axes, self._valued)
        if self._valued or (self._detail == "identity" and self._key is None):
            for path, leaf in self.leaves.items():
                if leaf.axis is not None:
                    builder = ColumnBuilder(leaf, self._valued, self._paddings.get(path))
                    builder.settled |= self.structure.rigid
                    for _ in range(len(self._epochs) + 1):
                        builder.begin_epoch()
                    self._builders[path], self._waiting[path] = builder, []
        if self._valued and not native:
            self._aliases = AliasWatcher(self.layout)
        return self.layout

    def add(self, item: Any, native: bool = False) -> None:
        """Take a batch, or a bundle of them."""
        batch = item.joined if isinstance(item, Bundle) else item
        layout = self.layout or self._start(batch, native)
        found = layout.leaves(batch)
        size = layout.count(found)
        sizes = item.sizes.tolist() if isinstance(item, Bundle) else [size]
        if self._aliases and not self._epochs:
            self._aliases.see(batch)
        if self._key is not None and self._detail != "count":
            self._keys.extend(key_fingerprints(self._key, batch, size, bool(layout.batched)))
        at = Place(len(self._epochs) + 1, self.steps + 1)
        for path, rows in self._survey.see(found, sizes, at, self._builders).items():
            self._waiting[path].append(rows)
            self._waiting_bytes += _nbytes(rows)
        self.steps, self.samples = self.steps + len(sizes), self.samples + size
        self._waiting_sizes += sizes
        self._waiting_samples += size
        if self._waiting_bytes >= _GROUP_BYTES or self._waiting_samples >= _GROUP_SAMPLES:
            self._reduce()
        else:  # the pipeline may refill its buffers before the group is reduced
            for pieces in self._waiting.values() if not native else ():
                pieces[-1] = _copy(pieces[-1])

    def _drop_disguised_constants(self) -> None:
        """Class weights can be as many as a batch has samples, but they never change."""
        for path, pieces in list(self._waiting.items())[1:]:
            first = pieces[0]
            if not isinstance(first, np.ndarray) or first.ndim != 1 or first.dtype.kind != "f":
                continue
            whole = [piece for piece in pieces if isinstance(piece, np.ndarray)]
            same = len(whole) > 1 and all(np.array_equal(first, piece) for piece in whole)
            lead = [fingerprints(rows).tobytes() for rows in next(iter(self._waiting.values()))[:2]]
            if same and len(set(first.tolist())) > 1 and len(set(lead)) > 1:
                self.leaves[path].axis = None
                self._survey.oddities.pop(path, None)
                del self._builders[path], self._waiting[path]

    def _reduce(self) -> None:
        if not self._waiting_sizes:
            return
        sizes = np.array(self._waiting_sizes)
        if not self._total:
            self._drop_disguised_constants()
        groups = {path: _joined(pieces) for path, pieces in self._waiting.items()}
        if not self._total and not self.structure.rigid:
            self._left = any(map(padding.pads_on_the_left, groups.values()))
        for path, builder in self._builders.items():
            builder.look_for_padding(groups[path], self._left and len(builder.leaf.shape) == 1)
            start = 0
            for rows in groups[path] if self._folded is None else ():
                builder.add(rows)
                if self._valued:
                    place_of = functools.partial(self._place, sizes, start)
                    summarise(builder.leaf, rows, place_of, self._detail == "ranges")
                start += len(rows)
        if self._folded is not None:
            self._folded[-1].extend(
                combine(
                    np.concatenate([self._builders[path].hash(rows) for rows in groups[path]])
                    for path in sorted(groups, key=repr)
                )
            )
        self._sizes.extend(sizes)
        self._reduced_steps, self._total = self.steps, self._total + self._waiting_samples
        self._waiting = {path: [] for path in self._waiting}
        self._waiting_sizes, self._waiting_bytes, self._waiting_samples = [], 0, 0
        if self._detail == "identity" and self._total > LONG_RECORDING and self._folded is None:
            self._fold()

    def _place(self, sizes: np.ndarray, start: int, row: int) -> Place:
        """Of a row of the group that is being reduced."""
        return Place(len(self._epochs) + 1, self._reduced_steps + step_of(sizes, start + row))

    def _fold(self) -> None:
        """From here on keep 8 bytes per sample, not 8 per leaf."""
        if not self._builders:
            return
        self._folded = []
        for builder in self._builders.values():
            builder.settle()
        for number in range(len(self._epochs) + 1):
            self._folded.append(Buffer(np.uint64))
            paths = sorted(self._builders, key=repr)
            self._folded[-1].extend(combine(self._builders[p].column(number).hashes for p in paths))
        for builder in self._builders.values():
            builder.forget()

    def _columns(self, epoch: int) -> dict[Path, Column]:
        if self._folded is not None:
            return {ALL_LEAVES: Column(self._folded[epoch].array())}
        return {path: builder.column(epoch) for path, builder in self._builders.items()}

    def recent(self, most: int) -> np.ndarray:
        """The content of this epoch's latest samples."""
        self._reduce()
        columns = self._columns(len(self._epochs)).values()
        return combine(c.hashes[-most:].copy() for c in columns) if columns else np.empty(0)

    def end_epoch(self, fresh: bool, complete: bool) -> None:
        self._reduce()
        if self._aliases:
            self._aliases.stop()
        keys = self._keys.array() if self._key is not None and self._detail != "count" else None
        self._epochs.append(Epoch(self._sizes.array(), {}, keys, fresh, complete))

    def epochs(self) -> list[Epoch]:
        return [
            Epoch(epoch.sizes, self._columns(number), epoch.keys, epoch.fresh, epoch.complete)
            for number, epoch in enumerate(self._epochs)
        ]

    def oddities(self) -> list[Finding]:
        return [
            *list(self._survey.oddities.values())[:1],
            *(self._aliases.findings() if self._aliases else ()),
        ]


def _copy(rows: Rows) -> Rows:
    if isinstance(rows, np.ndarray):
        return rows.copy()
    return [row.copy() if isinstance(row, np.ndarray) else row for row in rows]


def _nbytes(rows: Rows) -> int:
    if isinstance(rows, np.ndarray):
        return rows.nbytes
    return sum(len(r) if isinstance(r, str | bytes) else getattr(r, "nbytes", 64) for r in rows)
