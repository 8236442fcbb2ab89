"""Whether each pass over the data holds every sample once."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks import chance, offenders, repeats
from pipeline_checks.checks.labels import repeats_follow_labels
from pipeline_checks.checks.passes import Window, epochs_as_windows, names
from pipeline_checks.checks.subject import KEY, MoreEpochs, Results, Subject, suspect_for
from pipeline_checks.checks.tally import Tally, among, distinct, signature, tally
from pipeline_checks.display import count
from pipeline_checks.findings import Finding, Unchecked

_SEAM = 0.05  # buckets and parallel stages carry this share of a stream's pass into the next


def coverage(subject: Subject, allow_dropped: int = 0) -> Results:
    """`allow_dropped` is on top of what training may drop."""
    recording, strict = subject.recording, subject.strict
    if not strict and (subject.structure.resampled or repeats_follow_labels(subject)):
        yield _resampled(subject)
        return
    if not strict and (same := repeats.one_input(subject)):
        yield same
        return
    windows = epochs_as_windows(recording, subject.identity) if strict else subject.windows
    sizes = np.unique(recording.epochs[0].sizes)
    bucketed = int(sizes.sum()) * (len(sizes) > 2)  # each bucket holds back a partial batch
    if subject.training and not strict:
        allow_dropped += (bucketed or subject.batch_size) - 1
        if found := _wrong_steps(subject, allow_dropped):
            yield found
            return
    notes = []
    for window in windows:
        stream = not strict and recording.steps_per_epoch and not window.run[-1].complete
        blur = int(_SEAM * len(window)) + bucketed if stream else 0
        result = _judge(subject, window, windows, allow_dropped + blur, blur)
        if isinstance(result, Finding):
            yield result
            return
        notes += [result] if result else []
    yield from notes[:1]
    if not subject.size and not recording.steps_per_epoch and subject.identity.telling:
        yield from _shrinking(subject, windows)
    if subject.size and len(windows) > 1 and not subject.identity.blind:
        across = _same_samples_each_epoch if strict else _never_delivered
        yield from across(subject, windows, subject.size)


def _shrinking(subject: Subject, windows: list[Window]) -> Results:
    """With no size to go by, the first epoch stands for it."""
    first = windows[0]
    for window in windows[1:]:
        lost = len(first) - len(window)
        many = lost > max(2 * subject.batch_size, len(first) / 10)
        if window.whole and many and among(window.ids, first.ids).all():
            message = f"has only {len(window):,} of the {len(first):,} samples of {first.name}."
            fix = "start each epoch from all the data; reading should not remove any."
            yield subject.within(window, len(window), "missing-samples", message, fix)
            return


def _resampled(subject: Subject) -> Finding | Unchecked:
    window = subject.windows[0]
    counts, proof = tally(window.ids), next(subject.proven("collapsed-sampler"), None)
    if (proof or subject.size) and repeats.collapsed(subject, window, counts):
        return offenders.duplicates(subject, window, counts, collapsed=True)
    reason = "samples are drawn by weight, so an epoch need not hold each once."
    return proof or Unchecked("missing-samples", reason, "the pipeline without its resampling")


def _wrong_steps(subject: Subject, slack: int) -> Finding | None:
    """The passes of a stream can be right while `steps_per_epoch` does not fit the stated size."""
    steps, size = subject.recording.steps_per_epoch, subject.size
    samples = subject.recording.epochs[0].samples
    if (
        not (steps and size and subject.stated)
        or subject.recording.cut
        or abs(samples - size) <= slack
    ):
        return None
    return Finding(
        "missing-samples" if samples < size else "duplicate-samples",
        f"an epoch of {count(steps, 'step')} has {count(samples, 'sample')}, not {size:,}.",
        f"use steps_per_epoch={-(-size // subject.batch_size)}; if epochs are meant to be of that "
        "length, leave out size= and source=.",
        epoch=1,
    )


def _judge(
    subject: Subject, window: Window, windows: list[Window], drop: int, blur: int
) -> Finding | Unchecked | None:
    """`drop` samples may be missing, and `blur` may come twice."""
    size = subject.size
    if size and window.number and window.whole:
        size = min(size, len(window) + drop)  # a stream was cut into passes of this length
    counts = None if subject.stated_source else tally(window.ids)
    if counts and not counts.repeated.count and len(window) == size:
        return repeats.blindness(subject)
    if (rows := subject.source_ids) is not None and (size or 0) <= len(rows):
        against = tally(subject.as_in_source(window), rows)
        if not against.unknown.count or not _is_augmented(subject, window, windows, against):
            short = window.whole and (size or len(rows)) - len(window) > drop
            return _against_source(subject, window, against, short, blur)
    counts = counts or tally(window.ids)
    if size and len(window) > size:
        return _too_many(subject, window, counts, size)
    if size and window.whole and size - len(window) > drop:
        return offenders.shortfall(subject, window, counts)
    verdict = (
        repeats.verdict(subject, window, windows, counts) if counts.repeated.count > blur else None
    )
    if subject.stated_source and not isinstance(verdict, Finding):
        reason = "the samples are not the rows of source=, so only their number was checked."
        return Unchecked("missing-samples", reason, f"{KEY}, or size= in place of source=")
    if not size and not verdict:
        return Unchecked(
            "missing-samples", "the number of samples is not known.", "size= or source="
        )
    return verdict or repeats.blindness(subject)


def _is_augmented(subject: Subject, window: Window, windows: list[Window], counts: Tally) -> bool:
    """Whether the samples that the source lacks are many, and others in each pass."""
    other = next((each for each in windows if each is not window), None)
    if subject.recording.keyed or other is None:
        return subject.augmented and not subject.recording.keyed
    strangers = subject.as_in_source(window)[counts.unknown.first]
    again = among(strangers, subject.as_in_source(other)).mean()
    return counts.unknown.count > len(window) / 20 and bool(again < 0.9)


def _against_source(
    subject: Subject, window: Window, counts: Tally, short: bool, blur: int
) -> Finding | None:
    if short and not counts.unknown.count:
        return offenders.shortfall(subject, window, counts, in_source=True)
    if counts.repeated.count > blur:
        collapsed = (
            repeats.collapsed(subject, window, counts) and counts.missing.count > len(window) / 2
        )
        return offenders.duplicates(subject, window, counts, in_source=True, collapsed=collapsed)
    return offenders.strangers(subject, window, counts) if counts.unknown.count else None


def _too_many(subject: Subject, window: Window, counts: Tally, size: int) -> Finding:
    identity, total = subject.identity, len(window)
    if identity.blind and total % size == 0:
        message = f"has {total:,} samples, {total // size} times the {size:,} that it should."
        fix = "read the data once per epoch."
        return subject.within(
            window, size, "duplicate-samples", message, fix, "duplicate-samples/copies"
        )
    if identity.blind or counts.distinct > size or not (identity.telling or counts.copies > 1):
        message = f"has {count(total, 'sample')}, {total - size:,} more than {size:,}."
        fix = "remove filler rows and stray files, or correct size=."
        return subject.within(window, size, "extra-samples", message, fix)
    return offenders.duplicates(subject, window, counts)


def _same_samples_each_epoch(subject: Subject, windows: list[Window], size: int) -> Results:
    """Content that changes may be augmented; ids that change are other samples."""
    sure = not subject.identity.whole or suspect_for(subject.structure, "missing-samples/changing")
    if not sure or subject.stated_source or len({signature(each.ids) for each in windows}) == 1:
        return
    if (total := distinct(np.concatenate([window.ids for window in windows]))) > size:
        message = f"{names(windows)} hold different samples: {total:,} in all, not {size:,}."
        fix = "choose the samples once, and shuffle after that."
        yield subject.finding("missing-samples", message, fix, "missing-samples/changing")


def _never_delivered(subject: Subject, windows: list[Window], size: int) -> Results:
    """What one pass may drop, the next must deliver."""
    stated = subject.source_ids if subject.stated_source else None
    told_apart = subject.identity.telling or (stated is not None and distinct(stated) == size)
    if not subject.training or not told_apart:
        return
    first, lost = windows[0], ""
    if first.number or (subject.recording.steps_per_epoch and len(first) == size):
        whole = [window for window in windows if window.whole]
        known = subject.recording.keyed or subject.stated_source
        if len(whole) < 2 or not known or distinct(first.ids) == len(first) == size:
            return
        dropped = size - distinct(np.concatenate([window.ids for window in windows]))
        if (rows := subject.source_ids) is not None:
            seen = np.unique(np.concatenate([subject.as_in_source(each) for each in windows]))
            dropped = distinct(rows) - len(seen)
    else:
        same = len({signature(window.ids) for window in windows}) == 1
        dropped = (size - len(first)) * same
    if dropped <= 0:
        return
    message = f"the same {count(dropped, 'sample')} of {size:,} never came, in {names(windows)}."
    choices = chance.log_arrangements(np.array([dropped, size - dropped]))
    if choices * (len(windows) - 1) < chance.CONVINCING:
        yield MoreEpochs("missing-samples", message)
        return
    if (rows := subject.source_ids) is not None:
        lost = offenders.missing(tally(subject.as_in_source(first), rows).missing)
    fix = "shuffle all the samples before the epoch is cut, and check the bounds of each slice."
    yield subject.finding(
        "missing-samples", message + lost, fix, "missing-samples", "missing-samples/tail"
    )
