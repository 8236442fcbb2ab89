"""Assertions that hold pipelines against each other."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

from pipeline_checks.api.reading import (
    Key,
    Reading,
    ReadingOptions,
    budget_of,
    conclude,
    like,
    read_whole,
    source_of,
)
from pipeline_checks.checks import determinism, leakage, partition, same_data, skew
from pipeline_checks.checks.observed import Observed, Results
from pipeline_checks.checks.same_data.differences import Tolerance
from pipeline_checks.core import arguments
from pipeline_checks.core.findings import public
from pipeline_checks.recording.plan import Plan
from pipeline_checks.recording.recording import Recording

_NAMES = ("the first pipeline", "the second")


def _read_both(a: Any, b: Any, reading: Reading, epochs: int) -> tuple[Observed, Observed]:
    ours, theirs = (reading.plan(pipeline, epochs) for pipeline in (a, b))
    first = read_whole(a, ours)
    if theirs.steps_per_epoch and not isinstance(b, Recording):
        # The steps are the training data's; a split that ends by itself is read to its end.
        theirs = dataclasses.replace(theirs, whole_if_finite=True)
    return first, read_whole(b, like(theirs, first))


@public
def assert_disjoint(
    a: Any,
    b: Any,
    **options: Unpack[ReadingOptions],
) -> None:
    """Assert that no sample is in both pipelines, in any pair of epochs. Reads 3 of each.

    Traced samples are compared by their source rows and files, so augmentation hides nothing.

    Args:
        a: A pipeline, usually the training data.
        b: Another, whose samples are counted. `steps_per_epoch` does not cut it if it ends.

    Raises:
        PipelineAssertionError: With `leakage`, and the first shared samples.

    >>> x = np.random.default_rng(0).normal(size=(100, 8))
    >>> pc.assert_disjoint([x[:80]], [x[80:]])
    >>> pc.assert_disjoint([x[:80]], [x[77:]])
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: leakage: 3 of the 23 different samples of the second...
    """
    reading = Reading.of(options, pipelines=2)
    first, second = _read_both(a, b, reading, 3)
    conclude(
        leakage.leakage(first, second, _NAMES),
        ("first", first),
        ("second", second),
        budget=reading.budget,
    )


@public
def assert_same_preprocessing(
    a: Any,
    b: Any,
    **options: Unpack[ReadingOptions],
) -> None:
    """Assert that two pipelines' leaves agree in shape, dtype and scale. Reads 2 epochs of each.

    Args:
        a: A pipeline, usually the training data.
        b: Another. `steps_per_epoch` does not cut it if it ends.

    Raises:
        PipelineAssertionError: With `skew`, and each leaf that differs.

    >>> x = np.random.default_rng(0).random((200, 8, 8))
    >>> pc.assert_same_preprocessing([x[:100]], [x[100:]])
    >>> pc.assert_same_preprocessing([x[:100]], [255 * x[100:]])
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: skew: batch is about 0.49...
    """
    reading = Reading.of(options, pipelines=2)
    first, second = _read_both(a, b, reading, 2)
    conclude(skew.skew(first, second, _NAMES), budget=reading.budget)


@public
def assert_same_data(
    new: Any,
    old: Any,
    *,
    ordered: bool = False,
    rtol: float = 1e-5,
    atol: float = 1e-6,
    steps_per_epoch: int | None = None,
    key: Key = None,
    loop: str | None = None,
    batched: bool | None = None,
    timeout: float = 60,
    max_seconds: float | None = None,
) -> None:
    """Assert that a rewritten pipeline delivers the same samples as the old one, over one epoch.

    The order, the batch size, the padding and the framework may differ. Samples that are not equal
    bit for bit are compared within the tolerance, for which up to 512 MiB of each side is held.

    Args:
        new: The pipeline after the change.
        old: The pipeline before it, or a recording of it.
        ordered: True if the samples must also come in the same order.

    Raises:
        PipelineAssertionError: With `different-data`: the leaves that differ, in how many samples,
            by how much and in what pattern. With `undecided` if too much would have to be held.

    >>> x = np.random.default_rng(0).random((100, 8))
    >>> pc.assert_same_data(np.split(x[::-1] + 1e-9, 4), np.split(x, 10))
    >>> pc.assert_same_data(np.split(2 * x[::-1], 4), np.split(x, 10))
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: different-data: the new ... every value is doubled...
    """
    arguments.one_of("ordered", ordered, (True, False))
    tolerance = Tolerance(
        arguments.not_negative("rtol", rtol), arguments.not_negative("atol", atol)
    )
    reading = Reading(1, steps_per_epoch, key, loop, batched, timeout, budget_of(max_seconds, 2))
    plans = [
        same_data.keeping_all(reading.plan(pipeline, 1, may_sample=False))
        for pipeline in (new, old)
    ]

    def side(name: str, pipeline: Any, plan: Plan) -> same_data.Side:
        again = functools.partial(read_whole, pipeline, dataclasses.replace(plan, sample_bytes=1))
        spent = isinstance(pipeline, Iterator | Recording)
        return same_data.Side(name, read_whole(pipeline, plan), None if spent else again)

    before = side("the old pipeline", old, plans[1])
    after = side("the new pipeline", new, like(plans[0], before.observed))

    def differences() -> Results:
        if found := same_data.different_data(after, before, tolerance, ordered):
            yield found

    conclude(differences(), budget=reading.budget)


@public
def assert_reproducible(
    build: Callable[[], Any],
    **options: Unpack[ReadingOptions],
) -> None:
    """Assert that two builds, made and read one after the other, give the same epochs.

    Reads 2 epochs of each by default.

    Raises:
        PipelineAssertionError: With `irreproducible`, and the first step that differs.

    >>> def build(seed):
    ...     return np.split(np.random.default_rng(seed).permutation(100), 10)
    >>> pc.assert_reproducible(lambda: build(seed=0))
    >>> pc.assert_reproducible(lambda: build(seed=None))
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: irreproducible: two builds differ from epoch 1...
    """
    reading = Reading.of(options, pipelines=2)
    arguments.function("build", build, "makes the whole pipeline afresh")
    runs = []
    for _ in range(2):
        pipeline = build()
        runs.append(read_whole(pipeline, reading.plan(pipeline, 2)))
    conclude(determinism.same_runs(runs), budget=reading.budget)


@public
def assert_shards_partition(
    shards: Sequence[Any],
    *,
    size: int | None = None,
    source: Any = None,
    allow_dropped: int = 0,
    allow_repeated: int = 0,
    **options: Unpack[ReadingOptions],
) -> None:
    """Assert that the ranks share nothing, miss nothing and take equally many steps.

    Reads 2 epochs of each by default. What is missed is only checked if the size is known.

    Args:
        shards: Each rank's pipeline, or the recording that the rank made of it.
        size: The number of samples of all ranks together.
        allow_repeated: How many repeats may pad the ranks to one length.

    Raises:
        PipelineAssertionError: With `shard-overlap`, `uneven-shards` or `missing-samples`.

    >>> rows = np.arange(100)
    >>> pc.assert_shards_partition([[rows[0::2]], [rows[1::2]]], size=100)
    >>> pc.assert_shards_partition([[rows[0::2]], [rows[:50]]], size=100)
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: shard-overlap: in epoch 1 the ranks deliver 25...
    """
    reading = Reading.of(options, pipelines=len(arguments.shards(shards)))
    arguments.whole("allow_dropped", allow_dropped, least=0)
    arguments.whole("allow_repeated", allow_repeated, least=0)
    rows = source_of(source)
    ranks: list[Observed] = []
    plans = [reading.plan(each, 2, size=size) for each in arguments.shards(shards)]
    for each, plan in zip(shards, plans):
        ranks.append(read_whole(each, like(plan, ranks[0]) if ranks else plan))
    conclude(
        partition.partition(ranks, size, rows, allow_dropped, allow_repeated), budget=reading.budget
    )
