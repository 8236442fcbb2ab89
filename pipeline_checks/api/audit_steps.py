"""The steps of an audit: check the arguments, read each pipeline, and run the checks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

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
from pipeline_checks.core import arguments, settings
from pipeline_checks.core.display import listing
from pipeline_checks.core.faults import AUDIT_CODES
from pipeline_checks.loaders.models import facts_of
from pipeline_checks.recording.budget import Budget
from pipeline_checks.recording.plan import Plan
from pipeline_checks.recording.recording import Recording
from pipeline_checks.report import publishing
from pipeline_checks.report.result import Report

_TRAINING_WEIGHT = 3  # in the budget, against 1 for the validation data


class _Audit:
    """Reads pipelines in turn, and collects what the checks say of them."""

    def __init__(
        self,
        hints: Hints,
        checks: Sequence[UserCheck],
        budget: Budget | None,
        compares_splits: bool,
    ) -> None:
        self._hints, self._checks, self._compares_splits = hints, checks, compares_splits
        # size= and source= describe all the training data, not one rank or the validation data.
        self._other_hints = dataclasses.replace(hints, size=None, source=None)
        self._budget = budget
        self.results: list[tuple[str, Result]] = []
        self.shown: list[tuple[str, Observed]] = []

    def add(self, name: str, results: Iterable[Result]) -> None:
        self.results += [(name, result) for result in quietly(results, self._budget)]

    def _read(
        self, name: str, pipeline: Any, plan: Plan, check: Check, hints: Hints, role: Role
    ) -> Observed:
        plan = dataclasses.replace(plan, budget=self._budget)
        observed, results = examine(pipeline, plan, check, hints, role)
        self.results += [(name, r) for r in (*results, *everything.after_failed_reading(observed))]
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


def accepted_codes(ignore: Collection[str], checks: Sequence[UserCheck] = ()) -> set[str]:
    codes = {ignore} if isinstance(ignore, str) else set(ignore)
    for code in codes:
        arguments.one_of("a code in ignore", code, [*AUDIT_CODES, *map(code_of, checks)])
    return codes | settings.in_force().ignore


def _named(pipeline: Any, shards: Sequence[Any] | None) -> dict[str, Any]:
    if pipeline is None and shards is None:
        raise TypeError("There is nothing to audit; pass a pipeline, or shards=.")
    ranks = [] if shards is None else arguments.shards(shards)
    named = {} if pipeline is None else {"pipeline": pipeline}
    return {**named, **{f"rank {number}": each for number, each in enumerate(ranks)}}


def run_audit(
    pipeline: Any,
    *,
    role: str,
    size: int | None,
    source: Any,
    key: Key,
    steps_per_epoch: int | None,
    epochs: int,
    validation: Any,
    validation_steps: int | None,
    validation_split: float | None,
    batch_size: int | None,
    shards: Sequence[Any] | None,
    rebuild: Callable[[], Any] | None,
    labels: Any,
    model: Any,
    checks: Sequence[UserCheck],
    augmented: bool,
    allow_nan: bool | Collection[object],
    ignore: Collection[str],
    loop: str | None,
    batched: bool | None,
    timeout: float,
    max_seconds: float | None,
) -> Report:
    # Every argument is checked before anything is read.
    arguments.one_of("role", role, ("train", "eval"))
    arguments.whole("epochs", epochs)
    arguments.whole_or_none("validation_steps", validation_steps)
    if rebuild is not None:
        arguments.function("rebuild", rebuild, "makes the whole pipeline afresh")
    seconds = None if max_seconds is None else arguments.positive("max_seconds", max_seconds)
    checks, training = arguments.functions("checks", checks, "takes a batch"), role == "train"
    ignored, rows = accepted_codes(ignore, checks), source_of(source)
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

    weights = [1 if name == "validation" else _TRAINING_WEIGHT for name in plans]
    weights += [_TRAINING_WEIGHT] * (2 if rebuild else 0)
    run = _Audit(
        hints, checks, Budget(seconds, weights) if seconds else None, validation is not None
    )
    mains = [run.check(name, each, plans[name], Role(role)) for name, each in pipelines.items()]
    if (ranks := mains[pipeline is not None :]) and all(rank.readable for rank in ranks):
        run.add("", partition.partition(ranks, size, rows))
    if validation is not None:
        other = run.check("validation", validation, plans["validation"], Role.VALIDATION)
        run.add("", everything.of_splits(mains, other))
    if rebuild is not None and mains[0].readable:
        run.compare_builds(rebuild, lambda built: plan_of(built, min(epochs, 2)))

    report = Report.of(everything.folded(run.results, ignored), ignored, run.shown)
    if validation is not None and any(each.recording.shortcut for _, each in run.shown):
        report.notes.append("leaks were sought by row, index and file name, not in all the values.")
    publishing.publish(run.shown, [*report.findings, *report.warnings], data=True)
    return report
