"""Keeps each sample's key, and the ids that the adapter has traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline_checks.loaders.fingerprint import key_fingerprints
from pipeline_checks.loaders.origin import Trace
from pipeline_checks.recording.summaries.base import Batch, Buffer, Observer


class _Track:
    """One kind of id over the epochs. It is given up if any batch lacks one for each sample."""

    def __init__(self) -> None:
        self._epochs: list[Buffer] | None = []

    def add(self, ids: np.ndarray | None, batch: Batch) -> None:
        if self._epochs is None or not batch.size:
            return
        if ids is None or len(ids) != batch.size:
            self._epochs = None
            return
        while len(self._epochs) < batch.place.epoch:
            self._epochs.append(Buffer(np.uint64))
        self._epochs[-1].extend(ids)

    def of(self, epoch: int) -> np.ndarray | None:
        if not self._epochs:
            return None
        return (self._epochs[epoch] if epoch < len(self._epochs) else Buffer(np.uint64)).array()


class Ids(Observer):
    def __init__(self, key: Callable[[Any], Any] | None, batched: bool) -> None:
        self._key, self._batched = key, batched
        self.keys, self.rows, self.stored = _Track(), _Track(), _Track()
        self.zipped: list[_Track] = []
        self.note = ""
        """Why the traced ids were given up, if they were."""

    def see_batch(self, batch: Batch) -> None:
        if self._key is not None:
            self.keys.add(key_fingerprints(self._key, batch.raw, batch.size, self._batched), batch)
        trace = batch.trace or Trace()
        if trace.rows is not None and len(trace.rows) != batch.size:
            self.note = "a batch has more or fewer samples than the rows that it was made from"
        self.rows.add(trace.rows, batch)
        self.stored.add(trace.stored, batch)
        if batch.place == (1, 1):
            self.zipped = [_Track() for _ in trace.zipped]
        for number, track in enumerate(self.zipped):
            track.add(trace.zipped[number] if number < len(trace.zipped) else None, batch)
