"""Coverage findings, which name their samples and the steps at which those came."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks.passes import Window
from pipeline_checks.checks.subject import Subject
from pipeline_checks.checks.tally import Offenders, Tally
from pipeline_checks.display import MAX_OFFENDERS, count, listing
from pipeline_checks.findings import Finding

_LARGEST_ID = 2**40  # fingerprints this small are whole numbers that stand for themselves


def missing(rows: Offenders, noun: str = "source row") -> str:
    if not rows.count:
        return ""
    gaps, pattern = set(np.diff(rows.first).tolist()), ""
    if rows.count > 2 and rows.last - rows.first[0] + 1 == rows.count:
        return f"\nMissing: {noun}s {rows.first[0]} to {rows.last}."
    if rows.count > 2 and len(gaps) == 1 and gaps != {1}:
        pattern = f", one in every {gaps.pop():,}: look for a slice that ends one short"
    shown = listing(rows.first[:MAX_OFFENDERS], rows.count)
    return f"\nMissing: {noun}{'s' * (rows.count > 1)} {shown}{pattern}."


def _lost(subject: Subject, window: Window, counts: Tally, in_source: bool) -> str:
    if not window.whole or in_source:
        return missing(counts.missing) * window.whole
    size, ids = subject.size or 0, window.ids
    if not len(ids) or ids.max() >= size:
        return ""
    absent, rows = np.ones(size, bool), Offenders()  # ids within range(size) name themselves
    absent[ids.view(np.int64)] = False
    for start in range(0, size, 2**19):
        rows.add(start + np.flatnonzero(absent[start : start + 2**19]))
    return missing(rows, "id")


def _step(window: Window, position: int) -> str:
    place = window.place(position)
    return str(place) if window.number else f"step {place.step:,}"


def _repeated(subject: Subject, window: Window, counts: Tally, in_source: bool) -> str:
    ids, rows = (
        (subject.as_in_source(window), subject.source_ids) if in_source else (window.ids, None)
    )
    lines, named = [], 0
    for position in counts.repeated.first[:MAX_OFFENDERS].tolist():
        one, step = ids[position], _step(window, position)
        earlier = _step(window, int((ids == one).argmax()))
        where = f"again in {step}" if step == earlier else f"{earlier} and {step}"
        if rows is None and one >= _LARGEST_ID:
            lines.append(f"twice in {step}" if step == earlier else f"in {where}")
        else:
            name = f"id {one}" if rows is None else f"source row {(rows == one).argmax()}"
            lines.append(f"{name} ({where})")
            named += 1
    if not named:
        return f"\nThe first repeats come {'; '.join(dict.fromkeys(lines))}." * bool(lines)
    return f"\nRepeated: {listing(lines, counts.repeated.count)}."


def duplicates(
    subject: Subject,
    window: Window,
    counts: Tally,
    *,
    in_source: bool = False,
    collapsed: bool = False,
    sure: bool = True,
) -> Finding:
    first, size, total = int(counts.repeated.first[0]), subject.size, len(window)
    if collapsed:
        message = f"draws its {total:,} samples from only {counts.distinct:,} different ones."
        fix = "check the sampler's weights and the range of the indices that it draws."
        return subject.within(window, first, "collapsed-sampler", message, fix)
    extent = f", each coming {counts.most} times" * (counts.most == counts.copies)
    message = (
        f"has {count(total, 'sample')}, but only {counts.distinct:,} different ones{extent}."
        + _repeated(subject, window, counts, in_source)
        + _lost(subject, window, counts, in_source)
    )
    if subject.strict and subject.recording.steps_per_epoch and total != size:
        fix = "make the steps fit one pass: batch before repeating, and round the steps up."
    elif counts.copies > 1:
        fix = "read the data once per epoch, and move on through it with each batch."
    else:
        fix = "draw each epoch from one permutation of the indices, without replacement."
    fix += " If the data itself holds identical rows, pass source= or key=." * (not sure)
    topics = ["duplicate-samples/copies"] * (counts.copies > 1 or total > (size or total))
    return subject.within(
        window, first, "duplicate-samples", message, fix, *topics, "duplicate-samples"
    )


def strangers(subject: Subject, window: Window, counts: Tally) -> Finding:
    steps = listing(dict.fromkeys(_step(window, at) for at in counts.unknown.first[:100].tolist()))
    return subject.within(
        window,
        int(counts.unknown.first[0]),
        "extra-samples",
        f"has {count(counts.unknown.count, 'sample')} that the source does not, at {steps}."
        + _lost(subject, window, counts, in_source=True),
        "remove filler rows, and keep each sample's fields together and unchanged; if the "
        "pipeline changes them on purpose, pass key=.",
    )


def shortfall(
    subject: Subject, window: Window, counts: Tally, *, in_source: bool = False
) -> Finding:
    size, epoch = subject.size or 0, window.run[-1]
    short = size - len(window)
    tail = short < subject.batch_size
    fix = "check the slice bounds, filters and counts on the way from the source."
    topics = ["missing-samples/tail"] * tail + ["missing-samples"]
    topics += ["missing-samples/count"] * (len(window) * 2 <= size)
    if subject.recording.steps_per_epoch and not epoch.complete:
        fix, topics = (
            f"use steps_per_epoch={-(-size // subject.batch_size)}.",
            ["missing-samples/steps"],
        )
    elif tail and epoch.sizes.min() == epoch.sizes.max() and not len(window) % subject.batch_size:
        fix = f"keep the last, partial batch, and {fix}"
    fix += f" To allow this, pass allow_dropped={short}." * (tail and subject.strict)
    message = f"has {len(window):,} of the {count(size, 'sample')}; {short:,} never came."
    message += _lost(subject, window, counts, in_source)
    if in_source or (subject.identity.telling and not subject.structure.once):
        message += _repeated(subject, window, counts, in_source)
    return subject.within(window, len(window), "missing-samples", message, fix, *topics)
