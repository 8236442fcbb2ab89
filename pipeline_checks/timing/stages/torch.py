"""The cost of a `DataLoader`'s fetching, collating and transfer."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline_checks.adapters import adapter_for
from pipeline_checks.core.display import where
from pipeline_checks.timing.runner import Runner
from pipeline_checks.timing.stages.result import WORTH_ADVICE, Profile, Stage, best_times
from pipeline_checks.timing.stages.torch_probes import probed


def profile(pipeline: Any, runner: Runner, max_seconds: float) -> Profile:
    loader = pipeline
    workers, destination = loader.num_workers, runner.destination
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    copy = adapter_for(probed(loader))
    passes = []

    def one_pass() -> float:
        spent, start = np.zeros(4), time.perf_counter()
        batches = copy.open()
        try:
            for batch, times in itertools.islice(batches, runner.batches):
                spent += times
                if destination.moves:
                    destination.deliver(batch)
            destination.wait()
            passes.append((time.perf_counter() - start, *spent.tolist()))
        finally:
            copy.close(batches)
        return passes[-1][0]

    try:
        best_times([one_pass], max_seconds)
    finally:
        copy.finish()
    whole, fetch, fetch_on_core, collate, _ = min(passes)
    # Workers run side by side, so a pass takes only a part of the sum of their times.
    busy = max(1, min(workers, runner.batches))
    scale = min(1 / busy, whole / (fetch + collate))
    stages = (
        Stage("fetch", fetch * scale, _where(_fetcher(loader.dataset))),
        Stage("collate", collate * scale, _where(loader.collate_fn)),
        Stage("transfer", max(0.0, whole - (fetch + collate) * scale)),
    )
    room = workers < (cores or 1) or fetch_on_core < fetch / 4  # a free core, or waiting for I/O
    advice = dict(_suggestions(loader, stages, whole, room))
    note = "transfer is the rest: sampling, starting workers, sending, pinning and the device copy."
    return Profile(stages, runner.batches, 0.0, advice, (note,))


def _fetcher(dataset: Any) -> Any:
    names = ("__getitems__", "__iter__", "__getitem__")
    return next(filter(None, (getattr(dataset, name, None) for name in names)), None)


def _where(function: Any) -> str:
    code = getattr(function, "__code__", None)
    theirs = getattr(function, "__module__", "").startswith("torch.")
    return "" if code is None or theirs else where(code)


def _suggestions(
    loader: Any, stages: tuple[Stage, ...], whole: float, room: bool
) -> Iterator[tuple[str, str]]:
    transfer = stages[-1].seconds
    if transfer < whole / 2 and room:
        yield (
            "more-workers",
            f"raise num_workers from {loader.num_workers}, and keep them persistent.",
        )
    if transfer >= WORTH_ADVICE * whole and loader.num_workers and not loader.persistent_workers:
        yield "persistent-workers", "pass persistent_workers=True, so that workers start only once."
