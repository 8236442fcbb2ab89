"""All the checks at once, on one reading of each pipeline."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from pipeline_checks.adapters.models import facts_of
from pipeline_checks.api.reading import (
    Check,
    Key,
    Reading,
    examine,
    like,
    nothing,
    quietly,
    source_of,
)
from pipeline_checks.api.splits import splits
from pipeline_checks.checks import everything, partition, sameness
from pipeline_checks.checks.custom import CustomChecks, UserCheck, code_of
from pipeline_checks.checks.observed import Hints, Observed, Result, Role, named_by
from pipeline_checks.core import arguments, events
from pipeline_checks.core.display import listing
from pipeline_checks.core.faults import AUDIT_CODES
from pipeline_checks.core.findings import PipelineAssertionError, public
from pipeline_checks.core.help import with_shared_arguments
from pipeline_checks.recording import Plan, Recording
from pipeline_checks.report import publishing
from pipeline_checks.report.result import Report

_READING_SHARE = 0.75  # of the budget; judging what was read takes time too


class _Audit:
    """Reads pipelines in turn, and shares the time that is left among those still to come."""

    def __init__(
        self,
        hints: Hints,
        checks: Sequence[UserCheck],
        seconds: float | None,
        pipelines: int,
        compares_splits: bool,
    ) -> None:
        self._hints, self._checks, self._compares_splits = hints, checks, compares_splits
        # size= and source= describe all the training data, not one rank or the validation data.
        self._other_hints = dataclasses.replace(hints, size=None, source=None)
        self._end = None if seconds is None else time.monotonic() + seconds
        self._left = pipelines
        self.results: list[tuple[str, Result]] = []
        self.shown: list[tuple[str, Observed]] = []

    def add(self, name: str, results: Iterable[Result]) -> None:
        self.results += [(name, result) for result in quietly(results)]

    def _read(
        self, name: str, pipeline: Any, plan: Plan, check: Check, hints: Hints, role: Role
    ) -> Observed:
        if self._end is not None:
            share = _READING_SHARE * (self._end - time.monotonic()) / self._left
            plan = dataclasses.replace(plan, seconds=max(share, 0.01))
        self._left -= 1
        observed, results = examine(pipeline, plan, check, hints, role)
        self.add(name, [*results, *everything.after_failed_reading(observed)])
        return observed

    def check(self, name: str, pipeline: Any, plan: Plan, role: Role) -> Observed:
        """Read a pipeline, and run every check on it."""
        custom, model = CustomChecks(self._checks), self._hints.model
        plan = dataclasses.replace(
            plan,
            probes=True,
            compares_splits=self._compares_splits,
            steps_per_execution=model.steps_per_execution if model else 1,
        )
        if self._checks:
            plan = dataclasses.replace(plan, visit=custom.visit)
        if self.shown:
            plan = like(plan, self.shown[0][1])
        hints = self._hints if name == "pipeline" else self._other_hints
        if role == Role.VALIDATION:
            hints = dataclasses.replace(hints, augmented=False)
        observed = self._read(name, pipeline, plan, everything.of_one, hints, role)
        if not self.shown:
            _labels_must_exist(observed)
        self.shown.append((name, observed))
        self.add(name, custom.findings())
        return observed

    def compare_builds(self, rebuild: Callable[[], Any], plan_of: Callable[[Any], Plan]) -> None:
        builds = []
        for _ in range(2):
            built = rebuild()
            plan, hints = plan_of(built), self._other_hints
            builds.append(self._read("a new build", built, plan, nothing, hints, Role.TRAIN))
        if all(build.readable for build in builds):
            self.add("", sameness.same_runs(builds))


def _labels_must_exist(observed: Observed) -> None:
    leaves = observed.recording.leaves.values()
    for name in (observed.hints.labels or ()) if leaves else ():
        if not named_by(name, leaves):
            raise ValueError(
                f"labels names {name!r}, which the batch lacks; pass a key or a position of "
                f"{listing((leaf.name for leaf in leaves), last='or')}."
            )


def _ignored(ignore: Collection[str], checks: Sequence[UserCheck]) -> set[str]:
    codes = {ignore} if isinstance(ignore, str) else set(ignore)
    for code in codes:
        arguments.one_of("a code in ignore", code, [*AUDIT_CODES, *map(code_of, checks)])
    return codes


def _named(pipeline: Any, shards: Sequence[Any] | None) -> dict[str, Any]:
    if pipeline is None and shards is None:
        raise TypeError("There is nothing to audit; pass a pipeline, or shards=.")
    ranks = [] if shards is None else arguments.shards(shards)
    named = {} if pipeline is None else {"pipeline": pipeline}
    return {**named, **{f"rank {number}": each for number, each in enumerate(ranks)}}


@public
def audit(
    pipeline: Any = None,
    *,
    role: str = "train",
    size: int | None = None,
    source: Any = None,
    key: Key = None,
    steps_per_epoch: int | None = None,
    epochs: int = 3,
    validation: Any = None,
    validation_steps: int | None = None,
    validation_split: float | None = None,
    batch_size: int | None = None,
    shards: Sequence[Any] | None = None,
    rebuild: Callable[[], Any] | None = None,
    labels: str | int | bool | Sequence[str | int] | None = None,
    model: Any = None,
    checks: Sequence[UserCheck] = (),
    augmented: bool = False,
    allow_nan: bool | Collection[object] = False,
    ignore: Collection[str] = (),
    loop: str | None = None,
    batched: bool | None = None,
    timeout: float = 60,
    max_seconds: float | None = None,
) -> Report:
    """Find what is wrong with a pipeline, and the stage that causes it.

    Only the pipeline is needed. `report.unchecked` says which other argument would decide what is
    left open. To fail a test, use `assert_healthy`.

    Args:
        role: "train", or "eval" for data that must come exactly once and in a stable order.
        size: The number of samples in one pass. With `shards`, of all ranks together.
        validation: The validation pipeline, or `(x, y)` arrays. It is audited over 2 passes, in
            any order, and held against the training data.
        validation_steps: The steps of one validation pass, if that pipeline is endless.
        validation_split: For arrays: the share at their end that is held out, as in Keras' `fit`.
        batch_size: For arrays: the samples in a batch, 32 by default.
        shards: One pipeline or recording for each rank of a distributed job.
        rebuild: A function that makes the whole pipeline afresh. Two builds must be the same.
        labels: Which leaves are targets: a key, a position, a list of them, or False for none.
            By default they are the second item of the batch, or what is named like a label.
        model: The Keras, PyTorch or Hugging Face model. It is only inspected: for a built-in
            rescaling, its vocabulary, its classes, and whether its loss shifts the labels. With it
            some warnings become findings, and others go away.
        checks: Your own functions, each called on every batch. A failed `assert`, or returning
            False, becomes a finding whose code is the function's name.
        augmented: True if the samples are meant to differ from epoch to epoch.
        ignore: Codes that are accepted. They go to `report.ignored`.
        max_seconds: A budget for data that is too big to read. What a prefix does not decide is
            listed as unchecked.

    Returns:
        A `Report`, with `findings`, `warnings`, `unchecked` and `ignored`.

    Raises:
        TypeError, ValueError: An argument is wrong. A fault of the pipeline is never raised.

    >>> rng = np.random.default_rng(0)
    >>> x, y = rng.normal(size=(200, 8)), rng.integers(0, 2, 200)
    >>> pc.audit((x, y), validation_split=0.2).findings
    []
    >>> report = pc.audit((x[:160], y[:160]), validation=(x[150:], y[150:]))
    >>> print(report.findings[0])
    leakage: 10 of the 50 different samples of the validation data, over all passes, are also in...
    """
    # Every argument is checked before anything is read.
    arguments.one_of("role", role, ("train", "eval"))
    arguments.whole("epochs", epochs)
    arguments.whole_or_none("validation_steps", validation_steps)
    if rebuild is not None:
        arguments.function("rebuild", rebuild, "makes the whole pipeline afresh")
    seconds = None if max_seconds is None else arguments.positive("max_seconds", max_seconds)
    checks, training = arguments.functions("checks", checks, "takes a batch"), role == "train"
    ignored, rows = _ignored(ignore, checks), source_of(source)
    facts, allowed = None if model is None else facts_of(model), arguments.nan_leaves(allow_nan)
    hints = Hints(size, rows, key, arguments.labels(labels), augmented, allowed, facts)
    pipeline, validation = splits(pipeline, validation, validation_split, batch_size, training)
    pipelines = _named(pipeline, shards)
    if checks and any(isinstance(each, Recording) for each in (*pipelines.values(), validation)):
        raise TypeError("A recording holds no batches for checks=; pass the pipeline itself.")
    reading = Reading(None, steps_per_epoch, key, loop, batched, timeout)
    expected = size if size is not None or not rows else rows.size

    def plan_of(each: Any, epochs: int, **more: Any) -> Plan:
        return reading.plan(each, epochs, size=expected, evaluating=not training, **more)

    plans = {name: plan_of(each, epochs, needs_several=True) for name, each in pipelines.items()}
    if validation is not None:
        held_out = dataclasses.replace(reading, steps_per_epoch=validation_steps)
        plans["validation"] = held_out.plan(validation, 2, evaluating=True, optional_key=True)

    run = _Audit(hints, checks, seconds, len(plans) + (2 if rebuild else 0), validation is not None)
    mains = [run.check(name, each, plans[name], Role(role)) for name, each in pipelines.items()]
    if (ranks := mains[pipeline is not None :]) and all(rank.readable for rank in ranks):
        run.add("", partition.partition(ranks, size, rows))
    if validation is not None:
        other = run.check("validation", validation, plans["validation"], Role.VALIDATION)
        run.add("", everything.of_splits(mains, other))
    if rebuild is not None and mains[0].readable:
        run.compare_builds(rebuild, lambda built: plan_of(built, min(epochs, 2)))

    report = Report.of(everything.folded(run.results, ignored), ignored, run.shown)
    publishing.publish(run.shown, [*report.findings, *report.warnings], data=True)
    events.publish(report)
    return report


@public
def assert_healthy(
    pipeline: Any = None,
    *,
    role: str = "train",
    size: int | None = None,
    source: Any = None,
    key: Key = None,
    steps_per_epoch: int | None = None,
    epochs: int = 3,
    validation: Any = None,
    validation_steps: int | None = None,
    validation_split: float | None = None,
    batch_size: int | None = None,
    shards: Sequence[Any] | None = None,
    rebuild: Callable[[], Any] | None = None,
    labels: str | int | bool | Sequence[str | int] | None = None,
    model: Any = None,
    checks: Sequence[UserCheck] = (),
    augmented: bool = False,
    allow_nan: bool | Collection[object] = False,
    ignore: Collection[str] = (),
    loop: str | None = None,
    batched: bool | None = None,
    timeout: float = 60,
    max_seconds: float | None = None,
    strict: bool = False,
) -> None:
    """Run `audit`, and fail on any finding. Under pytest, warnings are shown in the summary.

    Args:
        strict: Fail on warnings too.

    Raises:
        PipelineAssertionError: With every finding whose code is not in `ignore`.

    >>> rng = np.random.default_rng(0)
    >>> x, y = rng.normal(size=(200, 8)), rng.integers(0, 2, 200)
    >>> pc.assert_healthy((x, y), validation_split=0.2)
    >>> x[7, 3] = np.nan
    >>> pc.assert_healthy((x, y), validation_split=0.2)
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: non-finite: batch[0] holds NaN in 3 of the 480...
    """
    given = dict(locals())
    del given["strict"]
    report = audit(**given)
    if failures := [*report.findings, *(report.warnings if strict else ())]:
        raise PipelineAssertionError(failures)


assert_healthy.__doc__ = with_shared_arguments(assert_healthy, also=audit)
