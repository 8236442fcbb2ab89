"""Advice is only given once a copy that follows it has been faster, with the same data."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from pipeline_checks.checks.observed import Observed
from pipeline_checks.checks.same_data import Side, different_data, keeping_all
from pipeline_checks.checks.same_data.differences import Tolerance
from pipeline_checks.reading.loop import read
from pipeline_checks.recording.plan import Plan
from pipeline_checks.timing.stages.result import times

WORTH_CHANGING = 1.1


def observed(pipeline: Any) -> Observed:
    """One pass, with all its samples. It raises if the pipeline does."""
    recording = read(pipeline, keeping_all(Plan(traced=False)))
    if recording.fault:
        raise ValueError(recording.fault.message)
    return Observed(recording)


def have_same_data(new: Observed, old: Observed) -> bool:
    with np.errstate(all="ignore"):
        sides = Side("new", new, None), Side("old", old, None)
        return different_data(*sides, Tolerance(), ordered=False) is None


def timer(pipeline: Any, pause: float = 0) -> Callable[[], float]:
    """Times a pass. `pause` stands for a training step."""

    def run() -> float:
        start = perf_counter()
        for _ in pipeline:
            if pause:
                time.sleep(pause)
        return perf_counter() - start

    return run


def gains(runs: Sequence[Callable[[], float]], seconds: float) -> list[float]:
    """Each later run's speed-up over the first, by the best or the median times: the lesser."""
    for run in runs[1:]:
        with contextlib.suppress(Exception):
            run()  # fills a cache, or starts the workers
    first, *others = times(runs, seconds)
    median = statistics.median
    return [min(min(first) / min(each), median(first) / median(each)) for each in others]


def worded(advice: str, gain: float, rewritten: object) -> str:
    return f"{advice} Tried: {gain:.1f} times as fast, as {rewritten}"
