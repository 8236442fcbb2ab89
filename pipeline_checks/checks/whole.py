"""Every check of one pipeline, and the folding of consequences into their causes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from pipeline_checks.checks import augmentation, content, coverage, mixing, order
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
    "collapsed-sampler": (*_COVERAGE[1:], *_ORDER),
    "duplicate-samples": ("missing-samples", "frozen-batches", "weak-shuffle"),
    "unstable-eval": ("missing-samples",),
    "unshuffled": ("weak-shuffle",),
    "frozen-shuffle": ("weak-shuffle",),
    "frozen-batches": ("weak-shuffle",),
}
_BY_STRUCTURE = ("bad-shape", "misaligned", "frozen-augmentation", "collapsed-sampler")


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
            for code in ("missing-samples", "duplicate-samples", "non-finite", "pipeline-error"):
                yield Unchecked(code, f"only the first {read} could be read in time.", needs)
        else:
            yield Unchecked("runs-out", f"time ran out in epoch {len(recording.epochs)}.", needs)
    if not readable(subject):
        yield from subject.proven(*(AUDIT_CODES if subject.training else _BY_STRUCTURE[:2]))
        return
    yield from content.shapes(subject)
    yield from content.finite(subject, allow_nan)
    yield from content.alignment(subject)
    yield from coverage.coverage(subject)
    if not subject.training:
        yield from order.stable_order(subject)
        return
    yield from order.changing_order(subject)
    yield from mixing.mixing(subject)
    yield from augmentation.augmentation(subject)
    if suspect_for(subject.structure, "leakage"):
        reason = "the samples are cut from a shuffle that is redone for each pass."
        yield Unchecked("leakage", reason, "validation=")


def folded(
    results: Iterable[tuple[str, Finding | Unchecked]], ignored: Collection[str]
) -> list[Finding | Unchecked]:
    """Each result comes with its pipeline's name, or "" if it is about two of them."""
    results = [
        (name, result)
        for name, result in results
        if result.code not in ignored or isinstance(result, Finding)
    ]
    found = [(name, result) for name, result in results if isinstance(result, Finding)]
    guilty = {result.at for name, result in found if result.code == "frozen-shuffle"} - {None}

    def follows(name: str, result: Finding | Unchecked) -> bool:
        for where, cause in found:
            near = where == name or not where or not name or where == "shards"
            if near and result.code in _CONSEQUENCES.get(cause.code, ()):
                return True
            if near and cause.code == result.code and isinstance(result, Unchecked):
                return True
            if isinstance(result, Finding) and cause.code != result.code:
                if cause.code == "leakage" and cause.stage and result.code == "unstable-eval":
                    return result.stage is not None and result.stage.startswith(("take", "skip"))
                if where == name and cause.code in _ORDER[:3] and "the same" in result.message:
                    if result.code == "missing-samples":
                        return True
        return (
            isinstance(result, Finding)
            and result.code == "frozen-augmentation"
            and result.at in guilty
            and result.stage == "itertools.cycle"
        )

    kept: dict[tuple[bool, str, bool], Finding | Unchecked] = {}
    for name, result in results:
        if result.code in ignored or follows(name, result):
            continue
        finding = isinstance(result, Finding)
        if name not in ("", "pipeline", "shards"):
            text = "message" if finding else "reason"
            result = dataclasses.replace(result, **{text: f"[{name}] {getattr(result, text)}"})
        kept.setdefault((finding, result.code, name == "validation"), result)
    return sorted(kept.values(), key=lambda result: AUDIT_CODES.index(result.code))
