"""With no source to ask: is a sample delivered twice, or does the data hold it twice?"""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks import offenders
from pipeline_checks.checks.passes import Window
from pipeline_checks.checks.subject import KEY, Subject, suspect_for
from pipeline_checks.checks.tally import Tally, among, batch_signatures, distinct, signature, tally
from pipeline_checks.display import count
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.fingerprint import scramble
from pipeline_checks.recording.layout import is_label

_COLLAPSED = 0.1
_FEW_TWINS = 0.1


def blindness(subject: Subject) -> Unchecked | None:
    if subject.identity.blind and not subject.structure.once:
        reason = "every sample is new in each epoch, so repeats cannot be seen."
        return Unchecked("duplicate-samples", reason, KEY)
    return None


def collapsed(subject: Subject, window: Window, counts: Tally) -> bool:
    """Whether a few samples are drawn at random over and over. Plain copies come equally often."""
    draws = min(len(window), subject.size or len(window))
    few = subject.identity.telling and counts.distinct <= _COLLAPSED * draws
    return few and counts.most != counts.copies and not same_batches(window)


def one_input(subject: Subject) -> Finding | None:
    """Preprocessing can erase all that tells samples apart, as an empty vocabulary does."""
    window, leaves = subject.windows[0], subject.recording.per_sample
    varied = [
        leaf for leaf in leaves if (window.hashes(leaf.path) != window.hashes(leaf.path)[0]).any()
    ]
    if len(window) < 20 or not 0 < len(varied) < len(leaves):
        return None
    if not all(is_label(leaf.path) and leaf.scalar for leaf in varied):
        return None
    message = f"has the same inputs in all {len(window):,} samples; only their labels differ."
    fix = "check the stages that decode, tokenise or scale them."
    return subject.within(window, 0, "collapsed-sampler", message, fix, "collapsed-sampler/inputs")


def same_batches(window: Window) -> bool:
    """Whether whole batches of several different samples come again, as they do not by chance."""
    sizes = np.bincount(window.batches) if window.number else window.run[0].sizes
    sizes = sizes[sizes > 0]
    signatures = batch_signatures(window.ids, sizes)[sizes >= 4]
    return (
        distinct(signatures) < len(signatures)
        and distinct(window.ids[: sizes[0]]) >= 0.9 * sizes[0]
    )


def verdict(
    subject: Subject, window: Window, windows: list[Window], counts: Tally
) -> Finding | Unchecked | None:
    identity, structure = subject.identity, subject.structure
    if identity.blind:
        return blindness(subject)
    if not subject.strict and _are_views(subject, window, counts):
        return None
    if not subject.size and (blanks := _blank_tail(subject, window)):
        message = f"ends in {blanks:,} blank samples that fill up its last batch."
        fix = "cut the last batch to its real length."
        return subject.within(window, len(window) - 1, "extra-samples", message, fix)
    open_question = Unchecked(
        "duplicate-samples",
        f"{count(counts.repeated.count, 'sample')} of {window.name} equal an earlier one, which "
        "may be how the data is.",
        f"size=, source= or {KEY}" if not subject.size else f"source= or {KEY}",
    )
    if not window.whole and not subject.size:  # this stretch may span more than one pass
        stuck = identity.telling and counts.distinct <= subject.batch_size < len(window) / 4
        return offenders.duplicates(subject, window, counts) if stuck else open_question
    if not subject.recording.keyed and _source_has_as_many_twins(subject, window, counts):
        return None
    others = [each for each in windows if each is not window and len(each) == len(window)]
    steady = all(signature(other.ids) == signature(window.ids) for other in others)
    copied = counts.copies > 1 and (
        identity.whole or bool(suspect_for(structure, "duplicate-samples/copies"))
    )
    exact = subject.size == len(window)
    if not identity.telling:
        doubled = copied and counts.distinct > 30 and not subject.size
        if doubled or (subject.strict and exact and not steady and not structure.random):
            return offenders.duplicates(subject, window, counts)
        return None if structure.once or (subject.strict and steady) else open_question
    few = collapsed(subject, window, counts)
    if subject.recording.keyed or (
        (few or same_batches(window)) and (identity.whole or not steady)
    ):
        return offenders.duplicates(subject, window, counts, collapsed=few)
    if structure.once and not suspect_for(structure, "duplicate-samples"):
        # Stored data often holds a few twins; but numbers at the source have shown theirs.
        shown = subject.strict and subject.own_source is not None and subject.own_source.numeric
        if not identity.whole or (counts.repeated.count <= _FEW_TWINS * len(window) and not shown):
            return None
    elif not steady and _redrawn(subject, window, others[0], counts, exact):
        return offenders.duplicates(subject, window, counts)
    wraps = counts.repeated.first[0] + counts.repeated.count == len(window) and not subject.size
    if subject.strict or copied or (wraps and counts.repeated.count > 1 and not subject.training):
        return offenders.duplicates(subject, window, counts, sure=False)
    return open_question


def _redrawn(subject: Subject, window: Window, other: Window, counts: Tally, exact: bool) -> bool:
    """Twins in the data are the same in every pass; repeats that come from drawing are not."""
    if not exact and counts.repeated.count <= subject.batch_size // 4:
        return False  # a dropped batch may part a few twins
    twice = np.unique(window.ids[counts.repeated.first])
    values, times = np.unique(other.ids[among(other.ids, twice)], return_counts=True)
    blanked = _blank(subject, window)[counts.repeated.first].all()  # by augmentation
    return bool(np.isin(twice, values[times > 1]).mean() < 0.6 and not blanked)


def _source_has_as_many_twins(subject: Subject, window: Window, counts: Tally) -> bool:
    """Maps change the rows, but not which of them are alike."""
    if (source := subject.own_source) is None:
        return False
    lost = tally(source.own_fingerprints()).distinct - counts.distinct
    return lost <= source.size - len(window)


def _are_views(subject: Subject, window: Window, counts: Tally) -> bool:
    """Contrastive training puts differently augmented views of a sample into one batch."""
    if subject.identity.whole or not window.run[0].columns or counts.copies < 2:
        return False
    per_batch = distinct(scramble(window.ids) + window.batches.astype(np.uint64))
    return per_batch == counts.distinct < distinct(window.content)


def _blank(subject: Subject, window: Window) -> np.ndarray:
    wide = [leaf for leaf in subject.recording.per_sample if leaf.numeric and not leaf.scalar]
    blank = np.full(len(window), bool(wide))
    for leaf in wide:
        changes = window.changes(leaf.path)
        blank &= changes == 1 if len(changes) else False
    return blank


def _blank_tail(subject: Subject, window: Window) -> int:
    """The number of blank samples that end the last batch, if there are none elsewhere."""
    if len(subject.recording.per_sample) > 2:  # a mask or a weight may mark them
        return 0
    blank = _blank(subject, window)
    number = int(blank.sum())
    return number if 1 < number < subject.batch_size and blank[-number:].all() else 0
