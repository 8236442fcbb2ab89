"""Every check of one pipeline, and the folding of consequences into their causes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from pipeline_checks.checks import (
    alignment,
    augmentation,
    content,
    coverage,
    mixing,
    order,
    sameness,
    skew,
)
from pipeline_checks.checks.subject import Results, Subject, suspect_for
from pipeline_checks.display import count
from pipeline_checks.findings import AUDIT_CODES, Finding, Unchecked

_COVERAGE = ("collapsed-sampler", "duplicate-samples", "extra-samples", "missing-samples")
_ORDER = ("unshuffled", "frozen-shuffle", "frozen-batches", "weak-shuffle")
_CONSEQUENCES = {
    "bad-shape": (*_COVERAGE, "misaligned", "skew"),
    "aliased-batches": (*_COVERAGE, "misaligned"),
    "misaligned": (*_COVERAGE[1:], "unstable-eval"),
    "shard-overlap": _COVERAGE,
    "uneven-shards": ("missing-samples",),
    "collapsed-sampler": (*_COVERAGE[1:], *_ORDER, "skew"),
    "duplicate-samples": ("missing-samples", "frozen-batches", "weak-shuffle"),
    "unstable-eval": ("missing-samples",),
    "unshuffled": ("weak-shuffle",),
    "frozen-shuffle": ("weak-shuffle",),
    "frozen-batches": ("weak-shuffle",),
}
_OWN_AUDIT = "{}, in pc.audit(validation, role='eval'),"
_NEED_AN_EPOCH = ("missing-samples", "duplicate-samples", "non-finite", "pipeline-error")


def readable(subject: Subject) -> bool:
    return subject.recording.fault is None and subject.recording.epochs[0].samples > 0


def despite_fault(subject: Subject) -> Results:
    if subject.recording.fault:
        reason = "reading failed, so nothing else was checked."
        yield Unchecked("missing-samples", reason, "the mended pipeline")


def everything(subject: Subject, allow_nan: bool | Collection[object]) -> Results:
    recording = subject.recording
    if recording.cut:
        read = count(sum(epoch.samples for epoch in recording.epochs), "sample")
        needs = "more max_seconds= (or, without that, a larger timeout=)"
        if len(recording.epochs) == 1:
            yield Unchecked("never-ends", f"epoch 1 had not ended after {read}.", needs)
            for code in _NEED_AN_EPOCH + ("frozen-shuffle",) * subject.training:
                yield Unchecked(code, f"only {read} could be read in time.", needs)
        else:
            yield Unchecked("runs-out", f"time ran out in epoch {len(recording.epochs)}.", needs)
    if not readable(subject):
        yield from subject.proven(
            *(AUDIT_CODES if subject.training else ("bad-shape", "misaligned"))
        )
        return
    yield from content.shapes(subject)
    yield from content.finite(subject, allow_nan)
    for result in (*alignment.alignment(subject), *coverage.coverage(subject)):
        if isinstance(result, Finding) or not subject.validating:
            yield result
        elif result.code != "misaligned":  # the hints are about the training data
            yield Unchecked(result.code, result.reason, _OWN_AUDIT.format(result.needs))
    if not subject.training:
        yield from sameness.stable_order(subject)
        return
    yield from order.changing_order(subject)
    yield from mixing.mixing(subject)
    yield from skew.drift(subject)
    yield from augmentation.augmentation(subject)
    if suspect_for(subject.structure, "leakage"):
        reason = "the samples are cut from a shuffle that is redone for each pass."
        yield Unchecked("leakage", reason, "validation=")


def _explains(cause: Finding, result: Finding | Unchecked, same_pipeline: bool) -> bool:
    if isinstance(result, Unchecked):
        return same_pipeline and result.code in (cause.code, *_CONSEQUENCES.get(cause.code, ()))
    if (cause.code, result.code) == ("leakage", "unstable-eval"):  # both from one reshuffled split
        return bool(cause.stage) and (result.stage or "").startswith(("take", "skip"))
    if cause.code in _ORDER[:3] and result.code == "missing-samples":
        return same_pipeline and result.epoch is None  # the same few are dropped each time
    if (cause.code, result.code) == ("frozen-shuffle", "frozen-augmentation"):
        return cause.stage is not None and cause.cause == result.cause
    return same_pipeline and result.code in _CONSEQUENCES.get(cause.code, ())


def folded(
    results: Sequence[tuple[str, Finding | Unchecked]], ignored: Collection[str]
) -> list[Finding | Unchecked]:
    """Root causes first, one of each kind. Each result comes with its pipeline's name, if one."""
    # An order that is ignored still explains its consequences: it is meant to be so.
    silent = set(ignored) - set(_ORDER)
    causes = [(n, r) for n, r in results if isinstance(r, Finding) and r.code not in silent]
    kept: dict[tuple[type, str, bool], Finding | Unchecked] = {}
    for name, result in results:
        if result.code in ignored or any(
            _explains(cause, result, where in (name, "") or not name) for where, cause in causes
        ):
            continue
        if name not in ("", "pipeline") and isinstance(result, Finding):
            result = dataclasses.replace(result, message=f"[{name}] {result.message}")
        elif isinstance(result, Unchecked):
            prefix = f"[{name}] " * (name not in ("", "pipeline"))
            result = Unchecked(result.code, prefix + result.reason, result.needs)
        kept.setdefault((type(result), result.code, name == "validation"), result)
    return sorted(kept.values(), key=lambda result: AUDIT_CODES.index(result.code))
