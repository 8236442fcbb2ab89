"""The audit's list of checks, and the folding of consequences into their causes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence

from pipeline_checks.checks import (
    alignment,
    augmentation,
    content,
    leakage,
    partition,
    sampled,
    skew,
)
from pipeline_checks.checks.observed import Observed, Result, Results, Role, suspect_for
from pipeline_checks.core.display import count
from pipeline_checks.core.faults import AUDIT_CODES, FAULTS, FROZEN_ORDER, ORDER
from pipeline_checks.core.findings import Finding, Unchecked
from pipeline_checks.values import (
    classes,
    columns,
    copies,
    geometry,
    mates,
    overflow,
    preparation,
    ranges,
    targets,
    text,
)

Check = Callable[[Observed], Results]
_SPLITS = ("the training data", "the validation data")
_SAME_IN_BOTH_SPLITS = ("overflow", "bad-range", "bad-tokens", "bad-labels", "augmented-apart")
_NEED_AN_EPOCH = ("missing-samples", "duplicate-samples", "non-finite", "pipeline-error")


def _may_leak(observed: Observed) -> Results:
    if suspect_for(observed.structure, "leakage"):
        reason = "the samples are cut from a shuffle that is redone for each pass."
        yield Unchecked("leakage", reason, "validation=")


_OF_ANY_DATA: tuple[Check, ...] = (
    content.shapes,
    content.finite,
    alignment.alignment,
    sampled.epoch_coverage,
    overflow.overflow,
    ranges.ranges,
    text.text,
    targets.targets,
    geometry.geometry,
)
_OF_TRAINING_DATA: tuple[Check, ...] = (
    sampled.changing_order,
    sampled.good_mixing,
    skew.drift,
    augmentation.augmentation,
    columns.target_leak,
    mates.batch_dependence,
    _may_leak,
)
_OF_EVALUATION_DATA: tuple[Check, ...] = (sampled.stable_order,)
_OF_IDS = (
    sampled.epoch_coverage,
    sampled.changing_order,
    sampled.good_mixing,
    sampled.stable_order,
)
_OF_TWO_SPLITS = (classes.classes, targets.blended_classes, preparation.preparation)


def of_one(observed: Observed) -> Results:
    """Every check of one pipeline."""
    yield from _out_of_time(observed)
    checks = _OF_ANY_DATA + (_OF_TRAINING_DATA if observed.training else _OF_EVALUATION_DATA)
    if not observed.readable:
        codes = AUDIT_CODES if observed.training else ("bad-shape", "misaligned")
        yield from observed.proven(*codes)
        checks = tuple(each for each in checks if each in _OF_IDS and observed.whole.readable)
    for check in checks:
        results = check(observed)
        for result in results if check in _OF_IDS else sampled.in_the_sample(observed, results):
            is_about_hints = isinstance(result, Unchecked) and check in _OF_ANY_DATA
            if observed.role != Role.VALIDATION or not is_about_hints:
                yield result
            elif isinstance(result, Unchecked) and result.code != "misaligned":
                # size= and source= describe the training data.
                needs = result.needs and f"{result.needs}, in pc.audit(validation, role='eval'),"
                yield Unchecked(result.code, result.reason, needs)


def of_splits(training: Sequence[Observed], validation: Observed) -> Results:
    """Every check that holds validation data against the training data of one or more ranks."""
    leaks = [result for each in training for result in leakage.leakage(each, validation, _SPLITS)]
    if len(training) > 1 and partition.have_own_splits(training):
        leaks = [partition.blamed_on_splits(r) if isinstance(r, Finding) else r for r in leaks]
    yield from leaks
    if not (training[0].readable and validation.readable):
        return
    if not any(isinstance(result, Finding) for result in leaks):
        for each in training:
            yield from copies.near_copies(each, validation) if each.readable else ()
    yield from skew.skew(training[0], validation, _SPLITS)
    for check in _OF_TWO_SPLITS:
        yield from check(training[0], validation)


def after_failed_reading(observed: Observed) -> Results:
    if observed.recording.fault:
        reason = "reading failed, so nothing else was checked."
        yield Unchecked("missing-samples", reason, "the mended pipeline")


def _out_of_time(observed: Observed) -> Results:
    if observed.recording.shortcut:
        yield from sampled.open_questions(observed)
    if not observed.recording.cut or observed.recording.shortcut:
        return
    epochs = observed.recording.epochs
    read = count(sum(epoch.samples for epoch in epochs), "sample")
    needs = "more max_seconds= (or, without that, a larger timeout=)"
    if not epochs[0].steps and observed.role != Role.VALIDATION:
        yield sampled.NO_BATCH
        return
    if len(epochs) > 1:
        yield Unchecked("runs-out", f"time ran out in epoch {len(epochs)}.", needs)
        return
    yield Unchecked("never-ends", f"epoch 1 had not ended after {read}.", needs)
    for code in (*_NEED_AN_EPOCH, "frozen-shuffle") if observed.training else _NEED_AN_EPOCH:
        yield Unchecked(code, f"only {read} could be read in time.", needs)


def _explains(cause: Finding, result: Result, same_pipeline: bool) -> bool:
    follows = result.code in FAULTS[cause.code].explains if cause.code in FAULTS else False
    if isinstance(result, Unchecked):
        return same_pipeline and (follows or result.code == cause.code)
    if cause.is_warning and not result.is_warning:
        return False
    if result.is_warning and not cause.is_warning and result.code == cause.code:
        return same_pipeline
    if (cause.code, result.code) == ("leakage", "unstable-eval"):  # both from one reshuffled split
        return bool(cause.stage) and (result.stage or "").startswith(("take", "skip"))
    if cause.code in FROZEN_ORDER and result.code == "missing-samples":
        return same_pipeline and result.epoch is None  # the same few are dropped each time
    if (cause.code, result.code) == ("frozen-shuffle", "frozen-augmentation"):
        return cause.stage is not None and cause.cause == result.cause
    return same_pipeline and follows


def _labelled(name: str, result: Result) -> Result:
    prefix = "" if name in ("", "pipeline") else f"[{name}] "
    if isinstance(result, Finding):
        return dataclasses.replace(result, message=prefix + result.message)
    return Unchecked(result.code, prefix + result.reason, result.needs)


def _no_pass(name: str, result: Result) -> Result:
    """An audit that got no batch must not pass, though the pipeline may only be slow to start."""
    if result is not sampled.NO_BATCH or name == "validation":
        return result
    fix = "look for a wait that nothing ends; if it only starts slowly, raise the budget."
    return Finding("stalls", sampled.NO_BATCH.reason, fix)


def folded(results: Sequence[tuple[str, Result]], ignored: Collection[str]) -> list[Result]:
    """Root causes first, one of each kind. Each result comes with its pipeline's name, if one."""
    # An order that is ignored still explains its consequences: it is meant to be so.
    silent = set(ignored) - set(ORDER)
    causes = [(n, r) for n, r in results if isinstance(r, Finding) and r.code not in silent]
    if all(cause.is_warning or cause.code in ignored for _, cause in causes):
        results = [(name, _no_pass(name, result)) for name, result in results]
    kept: dict[tuple[type, str, bool], Result] = {}
    for name, result in results:
        if not any(_explains(c, result, where in (name, "") or not name) for where, c in causes):
            # One function usually prepares the values of both splits, so that is one fault.
            by_split = result.code not in _SAME_IN_BOTH_SPLITS and name == "validation"
            kind = (type(result), result.code, by_split)
            kept.setdefault(kind, _labelled(name, result))
    place = {code: number for number, code in enumerate(AUDIT_CODES)}
    return sorted(kept.values(), key=lambda result: place.get(result.code, len(place)))
