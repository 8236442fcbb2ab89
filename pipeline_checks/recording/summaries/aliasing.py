"""Sees whether fetching a batch overwrites an earlier one."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline_checks.core.findings import Finding, finding_of
from pipeline_checks.loaders.adapter import Tensor
from pipeline_checks.loaders.fingerprint import UnreadableError, as_rows, fingerprints
from pipeline_checks.recording.layout import Layout, Path, name_of
from pipeline_checks.recording.summaries.base import Batch, Observer

_WATCHED_STEPS = 8
_HELD = 4


def digest(leaf: Tensor) -> bytes:
    """Of a leaf's first and last row: enough to tell one batch from another."""
    values = leaf.values()
    if not leaf.shape:
        values = [values]
    try:
        return b"".join(fingerprints(as_rows(end)).tobytes() for end in (values[:1], values[-1:]))
    except UnreadableError:
        return b""


class Aliasing(Observer):
    """Holds the first few batches for a few steps, as a prefetching loop would."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._steps = layout, 0
        self._held: list[tuple[Any, dict[Path, bytes]]] = []
        self._changes: list[tuple[int, Path]] = []

    def _digests(self, batch: Any) -> dict[Path, bytes]:
        leaves = self._layout.leaves(batch)
        return {
            p: digest(leaf) for p, leaf in leaves.items() if self._layout.axes.get(p) is not None
        }

    def see_batch(self, batch: Batch) -> None:
        if self._steps >= _WATCHED_STEPS or batch.place.epoch > 1:
            self._held.clear()
            return
        self._steps += 1
        now = [(held, self._digests(held)) for held, _ in self._held]
        changed = [
            path
            for (_, before), (_, after) in zip(self._held, now)
            for path in before
            if after.get(path) != before[path]
        ]
        self._changes += [(self._steps, path) for path in changed[:1]]
        self._held = [*now, (batch.raw, self._digests(batch.raw))][-_HELD:]

    def end_epoch(self) -> None:
        self._held.clear()

    def findings(self) -> list[Finding]:
        # A single change is only a stream that shuffles its arrays in place between passes.
        if len(self._changes) < np.clip(self._steps - 1, 2, 3):
            return []
        step, path = self._changes[0]
        return [
            finding_of(
                "aliased-batches",
                f"fetching step {step} overwrote {name_of(path)} of an earlier batch, as did "
                f"{len(self._changes) - 1} more of the first {self._steps} steps.",
                cause="The pipeline refills one buffer, so a loop that reads ahead (as fit() and "
                "any prefetch do) trains on overwritten batches.",
                epoch=1,
                step=step,
            )
        ]
