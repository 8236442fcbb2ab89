"""Brings what the ranks of a `torchrun` job have seen to rank 0, through the job's own store.

The process group is not used, since a rank may be stuck in one of its reductions.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import os
import pickle
import time
from typing import Any

from pipeline_checks.loaders.origin import Origin
from pipeline_checks.loaders.training import Training
from pipeline_checks.reading.loop import read
from pipeline_checks.recording.plan import Plan
from pipeline_checks.recording.recording import Recording

_CHUNK_BYTES = 4 << 20  # the store refuses values of over 8 MiB
_CONNECT_SECONDS = 30


@dataclasses.dataclass
class Summary:
    """What one rank sends."""

    recordings: list[Recording]
    rows: list[Any]
    """For each recording, the sizes of its stores and the rows that it is given of them."""
    failure: str


def recorded(training: Training, seconds: float) -> Recording:
    if isinstance(training.pipeline, Recording):
        return training.pipeline
    plan = Plan(training.epochs, training.steps_per_epoch, seconds=seconds, compares_splits=True)
    return read(training.pipeline, plan)


def _rows(recording: Recording) -> Any:
    origin = recording.epochs[0].origin
    return origin and ([store.size for store in origin.stores], origin.order)


def summary_of(recordings: list[Recording], failure: str) -> Summary:
    plain = [
        dataclasses.replace(r, fault=r.fault and dataclasses.replace(r.fault, error=None))
        for r in recordings
    ]
    return Summary(plain, list(map(_rows, recordings)), failure)


def with_stores_of(own: Recording, theirs: Recording, rows: Any) -> Recording:
    """Ranks that divide one dataset by index have the same stores, which cannot be sent."""
    origin = own.epochs[0].origin
    if origin and rows and own.structure.total and rows[0] == _rows(own)[0]:
        shared = Origin(origin.stores, rows[1])
        for epoch in theirs.epochs:
            epoch.origin = shared
    return theirs


class Ranks:
    def __init__(self) -> None:
        in_job = all(os.environ.get(name) for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))
        self.count = int(os.environ.get("WORLD_SIZE", "1")) if in_job else 1
        self.rank = int(os.environ["RANK"]) if self.count > 1 else 0

    @functools.cached_property
    def _store(self) -> Any:
        from torch import distributed

        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = distributed.TCPStore(*address, timeout=datetime.timedelta(seconds=_CONNECT_SECONDS))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return distributed.PrefixStore(f"pipeline-checks/{attempt}", store)

    def agree(self, key: str, proposal: int) -> int:
        """The first number that any rank has proposed for `key`."""
        return int(self._store.compare_set(key, "", str(proposal)))

    def agreed(self, key: str) -> int | None:
        return int(self._store.get(key)) if self._store.check([key]) else None

    def wait_for(self, key: str, until: float) -> int | None:
        while (value := self.agreed(key)) is None and time.monotonic() < until:
            time.sleep(0.05)
        return value

    def send(self, summary: Summary) -> None:
        data = pickle.dumps(summary)
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{self.rank}/{number}", data[start : start + _CHUNK_BYTES])
        self.agree(f"{self.rank}/chunks", len(starts))

    def receive(self, rank: int, until: float) -> Summary:
        if (chunks := self.wait_for(f"{rank}/chunks", until)) is None:
            return Summary([], [], "it did not report in time")
        return pickle.loads(b"".join(self._store.get(f"{rank}/{n}") for n in range(chunks)))
