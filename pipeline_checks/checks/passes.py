"""Cuts a recording into passes over the data, which in a repeated stream are not its epochs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline_checks.checks.identity import Identity
from pipeline_checks.checks.tally import distinct
from pipeline_checks.display import listing
from pipeline_checks.recording.data import Epoch, Place, Recording, step_of
from pipeline_checks.recording.layout import Path

_MOST_PASSES = 128


@dataclass
class Window:
    """A stretch of the samples that one iterator gave."""

    run: list[Epoch]
    first_epoch: int
    identity: Identity
    start: int
    stop: int
    whole: bool
    """It should hold every sample."""
    number: int | None = None
    """Which pass of a stream it is; None if it is simply an epoch."""

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def name(self) -> str:
        return f"epoch {self.first_epoch}" if self.number is None else f"pass {self.number}"

    def column(self, view: Callable[[Epoch], np.ndarray]) -> np.ndarray:
        parts, offset = [], 0
        for epoch in self.run:
            if offset < self.stop and offset + epoch.samples > self.start:
                parts.append(view(epoch)[max(self.start - offset, 0) : self.stop - offset])
            offset += epoch.samples
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [view(self.run[0])[:0]])

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return self.column(self.identity.of)

    @property
    def content(self) -> np.ndarray:
        return self.column(lambda epoch: epoch.content)

    def hashes(self, path: Path) -> np.ndarray:
        return self.column(lambda epoch: epoch.columns[path].hashes)

    def probes(self, path: Path) -> np.ndarray:
        return self.column(lambda epoch: epoch.columns[path].probes)

    def changes(self, path: Path) -> np.ndarray:
        return self.column(lambda epoch: epoch.columns[path].changes)

    @functools.cached_property
    def batches(self) -> np.ndarray:
        """For each sample, the number of its batch within the window."""
        sizes = np.concatenate([epoch.sizes for epoch in self.run])
        numbers = np.repeat(np.arange(len(sizes)), sizes)[self.start : self.stop]
        return numbers - numbers[:1]

    def place(self, position: int) -> Place:
        position += self.start
        for number, epoch in enumerate(self.run, self.first_epoch):
            if position < epoch.samples or epoch is self.run[-1]:
                return Place(number, min(step_of(epoch.sizes, position), max(epoch.steps, 1)))
            position -= epoch.samples
        raise AssertionError("a window has at least one epoch")


def names(windows: list[Window]) -> str:
    """`epochs 1, 2 and 3`."""
    if all(window.number is None for window in windows):
        return f"epochs {listing(window.first_epoch for window in windows)}"
    return f"passes {listing(window.number or 1 for window in windows)} over the data"


def epochs_as_windows(recording: Recording, identity: Identity) -> list[Window]:
    last = len(recording.epochs) if recording.cut or recording.fault else None
    return [
        Window([epoch], number, identity, 0, epoch.samples, number != last or epoch.complete)
        for number, epoch in enumerate(recording.epochs, 1)
        if epoch.samples
    ]


def _period(
    recording: Recording, identity: Identity, run: list[Epoch], size: int | None
) -> int | None:
    """The length of a pass. A stream may drop each pass's last, partial batch."""
    ids, batch = np.concatenate([identity.of(epoch) for epoch in run]), int(run[0].sizes.max())
    known = size is not None
    if size is None:
        if identity.blind:
            return None
        for shift in np.flatnonzero(ids[: len(ids) * 2 // 3] == ids[0])[1:20].tolist():
            if shift > batch and np.array_equal(ids[shift:], ids[:-shift]):
                return shift
        size = distinct(ids)
        if not identity.telling or len(ids) < size * 1.2:
            return None

    def repeats(period: int) -> int:
        starts = range(0, min(len(ids), 4 * period), period)
        return sum(len(part := ids[at : at + period]) - distinct(part) for at in starts)

    best = min((size, size - size % batch or size), key=repeats)
    blurred = recording.structure.once and any(
        "duplicate-samples" in suspect.codes for suspect in recording.structure.suspects
    )
    return best if known or blurred or not repeats(best) else None


def passes(
    recording: Recording, identity: Identity, size: int | None, stated: bool
) -> list[Window]:
    structure = recording.structure
    repeated = structure.passes > 1 and (not stated or size != structure.size)
    if recording.steps_per_epoch is None and not repeated:
        return epochs_as_windows(recording, identity)
    if repeated and stated and recording.steps_per_epoch is None:
        if size is None or size % structure.passes:
            return epochs_as_windows(recording, identity)
        size //= structure.passes
    runs: list[tuple[int, list[Epoch]]] = []
    for number, epoch in enumerate(recording.epochs, 1):
        if epoch.fresh or not runs:
            runs.append((number, []))
        runs[-1][1].append(epoch)
    windows: list[Window] = []
    for first, run in runs:
        if not (total := sum(epoch.samples for epoch in run)):
            continue
        one_pass = run[-1].complete and structure.passes == 1 and structure.finite
        period = None if one_pass else _period(recording, identity, run, size)
        if period is None and not one_pass:
            for number, epoch in enumerate(run, first):
                windows.append(Window([epoch], number, identity, 0, epoch.samples, False))
            continue
        period = period or total
        aligned = all(epoch.samples == min(period, total) for epoch in run)
        for index, start in enumerate(range(0, min(total, _MOST_PASSES * period), period)):
            whole = start + period <= total
            if aligned:
                windows.append(
                    Window([run[index]], first + index, identity, 0, run[0].samples, whole)
                )
            else:
                stop = min(start + period, total)
                windows.append(Window(run, first, identity, start, stop, whole, len(windows) + 1))
    return [window for window in windows if len(window)]
