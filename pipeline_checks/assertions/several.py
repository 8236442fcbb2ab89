"""Assertions that hold pipelines against each other."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from pipeline_checks import arguments
from pipeline_checks.assertions.examining import (
    Reading,
    conclude,
    like,
    plan_for,
    read_whole,
    source_of,
)
from pipeline_checks.checks import leakage, partition, sameness, skew
from pipeline_checks.checks.subject import Subject
from pipeline_checks.findings import public

_NAMES = ("the first pipeline", "the second")
_BUILDS = "makes the whole pipeline afresh"


def _read_both(a: Any, b: Any, reading: Reading, epochs: int) -> tuple[Subject, Subject]:
    plans = [plan_for(pipeline, reading, epochs) for pipeline in (a, b)]
    first = read_whole(a, plans[0])
    second = plans[1]
    if second.steps_per_epoch and not isinstance(b, type(first.recording)):
        # The steps are the training data's; a split that ends by itself is read to its end.
        second = dataclasses.replace(second, whole_if_finite=True)
    return first, read_whole(b, like(second, first))


@public
def assert_disjoint(a: Any, b: Any, **reading: Unpack[Reading]) -> None:
    """No sample is in both `a` and `b`, in any pair of their epochs."""
    first, second = _read_both(a, b, reading, 3)
    conclude(leakage.leakage(first, second, _NAMES), ("first", first), ("second", second))


@public
def assert_same_preprocessing(a: Any, b: Any, **reading: Unpack[Reading]) -> None:
    """The leaves of `a` and `b` agree in shape, dtype and scale."""
    first, second = _read_both(a, b, reading, 2)
    conclude(skew.skew(first, second, _NAMES))


@public
def assert_reproducible(build: Callable[[], Any], **reading: Unpack[Reading]) -> None:
    """Two pipelines from `build`, made and read one after the other, give the same epochs."""
    arguments.function("build", build, _BUILDS)
    runs = []
    for _ in range(2):
        pipeline = build()
        runs.append(read_whole(pipeline, plan_for(pipeline, reading, 2)))
    conclude(sameness.same_runs(runs))


@public
def assert_shards_partition(
    shards: Sequence[Any],
    *,
    size: int | None = None,
    source: Any = None,
    allow_dropped: int = 0,
    allow_repeated: int = 0,
    **reading: Unpack[Reading],
) -> None:
    """The ranks share nothing, take equally many steps and, given `size` or `source`, miss nothing.

    `shards` has each rank's pipeline, or the recording that the rank made of it.
    """
    arguments.whole("allow_dropped", allow_dropped, least=0)
    arguments.whole("allow_repeated", allow_repeated, least=0)
    rows = source_of(source)
    ranks: list[Subject] = []
    plans = [plan_for(each, reading, 2, size=size) for each in arguments.shards(shards)]
    for each, plan in zip(shards, plans):
        ranks.append(read_whole(each, like(plan, ranks[0]) if ranks else plan))
    conclude(partition.partition(ranks, size, rows, allow_dropped, allow_repeated))
