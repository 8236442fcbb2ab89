"""All the checks at once, on one reading of each pipeline."""

from __future__ import annotations

import dataclasses
import inspect
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ParamSpec

from pipeline_checks import arguments, events
from pipeline_checks.assertions.examining import (
    Check,
    Reading,
    Result,
    examine,
    like,
    nothing,
    plan_for,
    source_of,
)
from pipeline_checks.checks import leakage, partition, sameness, skew, whole
from pipeline_checks.checks.subject import Subject
from pipeline_checks.findings import AUDIT_CODES, Finding, PipelineAssertionError, public
from pipeline_checks.recording import Plan
from pipeline_checks.report import examined
from pipeline_checks.report.result import Report

_P = ParamSpec("_P")
_NAMES = ("the training data", "the validation data")


class _Audit:
    """Reads pipelines in turn, and shares the time that is left among those still to come."""

    def __init__(self, seconds: float | None, pipelines: int) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds
        self._left = pipelines
        self.results: list[tuple[str, Result]] = []
        self.subjects: list[tuple[str, Subject]] = []

    def read(self, name: str, pipeline: Any, plan: Plan, check: Check, **facts: Any) -> Subject:
        if self._end is not None:
            # Judging what was read takes time too.
            share = 0.75 * (self._end - time.monotonic()) / self._left
            plan = dataclasses.replace(plan, seconds=max(share, 0.01))
        self._left -= 1
        subject, results = examine(pipeline, plan, check, **facts)
        self.subjects.append((name, subject))
        self.add(name, [*results, *whole.despite_fault(subject)])
        return subject

    def add(self, name: str, results: Iterable[Result]) -> None:
        self.results += [(name, result) for result in results]


def _codes(ignore: Collection[str]) -> set[str]:
    codes = {ignore} if isinstance(ignore, str) else set(ignore)
    for code in codes:
        arguments.one_of("a code in ignore", code, AUDIT_CODES)
    return codes


@public
def audit(
    pipeline: Any = None,
    *,
    role: str = "train",
    size: int | None = None,
    source: Any = None,
    key: Callable[[Any], Any] | None = None,
    steps_per_epoch: int | None = None,
    epochs: int = 3,
    validation: Any = None,
    validation_steps: int | None = None,
    shards: Sequence[Any] | None = None,
    rebuild: Callable[[], Any] | None = None,
    augmented: bool = False,
    allow_nan: bool | Collection[object] = False,
    ignore: Collection[str] = (),
    loop: str | None = None,
    batched: bool | None = None,
    timeout: float = 60,
    max_seconds: float | None = None,
) -> Report:
    """Find what is wrong with `pipeline`, or with its `shards`, and the stage that causes it.

    Every other argument is optional. `report.unchecked` says which would decide what is left open.
    """
    if pipeline is None and shards is None:
        raise TypeError("There is nothing to audit; pass a pipeline, or shards=.")
    arguments.one_of("role", role, ("train", "eval"))
    arguments.whole("epochs", epochs)
    arguments.whole_or_none("validation_steps", validation_steps)
    if rebuild is not None:
        arguments.function("rebuild", rebuild, "makes the whole pipeline afresh")
    seconds = None if max_seconds is None else arguments.positive("max_seconds", max_seconds)
    ignored, allowed, rows = _codes(ignore), arguments.nan_leaves(allow_nan), source_of(source)
    training, expected = role == "train", size if size is not None or not rows else rows.size
    reading = Reading(key=key, loop=loop, batched=batched, timeout=timeout)

    def plan(of: Any, epochs: int, steps: int | None, **more: Any) -> Plan:
        given: Reading = {**reading, "steps_per_epoch": steps}
        return plan_for(of, given, epochs, size=expected, evaluating=not training, **more)

    def checks(subject: Subject) -> Iterable[Result]:
        return whole.everything(subject, allowed)

    # Every argument is checked before anything is read.
    mains = [("pipeline", pipeline)] * (pipeline is not None)
    if shards is not None:
        mains += [(f"rank {n}", each) for n, each in enumerate(arguments.shards(shards))]
    plans = [plan(each, epochs, steps_per_epoch, needs_several=True) for _, each in mains]
    held_out = None if validation is None else plan(validation, 2, validation_steps)
    run = _Audit(seconds, len(mains) + (validation is not None) + 2 * (rebuild is not None))

    subjects: list[Subject] = []
    for (name, each), how in zip(mains, plans):
        own = {"stated_size": size, "stated_source": rows} if name == "pipeline" else {}
        how = like(how, subjects[0]) if subjects else how
        subjects.append(
            run.read(name, each, how, checks, training=training, augmented=augmented, **own)
        )
    if (ranks := subjects[pipeline is not None :]) and all(map(whole.readable, ranks)):
        run.add("", partition.partition(ranks, size, rows))
    if held_out is not None:
        held_out = dataclasses.replace(held_out, evaluating=True, size=None, optional_key=True)
        other = run.read(
            "validation",
            validation,
            like(held_out, subjects[0]),
            checks,
            training=False,
            validating=True,
        )
        for subject in subjects:
            run.add("", leakage.leakage(subject, other, _NAMES))
        if whole.readable(subjects[0]) and whole.readable(other):
            run.add("", skew.skew(subjects[0], other, _NAMES))
    if rebuild is not None and whole.readable(subjects[0]):
        builds = []
        for _ in range(2):
            built = rebuild()
            builds.append(
                run.read(
                    "a new build", built, plan(built, min(epochs, 2), steps_per_epoch), nothing
                )
            )
        if all(map(whole.readable, builds)):
            run.add("", sameness.same_runs(builds))

    results = whole.folded(run.results, ignored)
    report = Report(
        [result for result in results if isinstance(result, Finding)],
        [result for result in results if not isinstance(result, Finding)],
    )
    examined.publish(run.subjects[: len(mains) + (validation is not None)])
    events.publish(report)
    return report


def _asserting(function: Callable[_P, Report]) -> Callable[_P, None]:
    """Gives editors, type checkers and `help` the arguments of `function`."""

    def assert_healthy(*args: _P.args, **kwargs: _P.kwargs) -> None:
        """`audit`, failing on any finding whose code is not in `ignore`."""
        if findings := function(*args, **kwargs).findings:
            raise PipelineAssertionError(findings)

    signature = inspect.signature(function).replace(return_annotation="None")
    vars(assert_healthy)["__signature__"] = signature
    assert_healthy.__qualname__ = assert_healthy.__name__
    return public(assert_healthy)


assert_healthy = _asserting(audit)
