"""Whether a shuffle mixes as a true permutation would. Each test needs a large effect too."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks import chance, labels
from pipeline_checks.checks.passes import Window
from pipeline_checks.checks.subject import KEY, Results, Subject
from pipeline_checks.checks.tally import matched
from pipeline_checks.findings import Finding, Unchecked

_MOST_SAMPLES = 200_000
_GROUP = 32  # stands in for a batch where batches are too small to show anything
_CLUSTERED_LABELS = 0.1
_CLUSTERED_TARGETS = 0.25
_CORRELATED = 0.25
_FIX = "shuffle over the whole data set: use a buffer as large as the data, or permute the indices."


def _groups(window: Window, length: int) -> np.ndarray:
    batches = window.batches[:length]
    return batches if length >= 4 * (batches[-1] + 1) else np.arange(length) // _GROUP


def _pairs(counts: np.ndarray) -> float:
    return float((counts * (counts - 1.0)).sum())


def mixing(subject: Subject) -> Results:
    window = subject.windows[0]
    if len(window) < 2:
        return
    by_design = labels.bucketed_by_length(subject, window)
    found = None
    for leaf in labels.label_leaves(subject.recording) if not by_design else ():
        classes, continuous = labels.classes_of(leaf, window)
        groups = _groups(window, len(classes))
        by_design |= labels.grouped_on_purpose(classes, groups)
        if not by_design:
            found = found or _labels(subject, window, leaf.name, classes, groups, continuous)
    comparisons = _comparisons(subject)
    found = found or _positions(subject, comparisons, by_design)
    if found:
        yield found
    elif not comparisons and (subject.strict or not labels.label_leaves(subject.recording)):
        reason = "no sample could be followed from one epoch to the next."
        yield Unchecked(
            "weak-shuffle",
            reason,
            "source= or epochs=2" if len(subject.windows) < 2 else f"source= or {KEY}",
        )


def _labels(
    subject: Subject,
    window: Window,
    name: str,
    classes: np.ndarray,
    groups: np.ndarray,
    continuous: bool,
) -> Finding | None:
    cells = np.unique(groups.astype(np.int64) * (classes.max() + 1) + classes, return_counts=True)
    within = _pairs(cells[1]) / max(_pairs(np.bincount(groups)), 1)
    overall = _pairs(np.bincount(classes)) / _pairs(np.array([len(classes)]))
    if within - overall <= (1 - overall) * (
        _CLUSTERED_TARGETS if continuous else _CLUSTERED_LABELS
    ):
        return None
    if chance.of_clusters(classes, groups) < chance.CONVINCING:
        return None
    what = f"quartile of {name}" if continuous else f"label in {name}"
    message = (
        f"in {window.name}, two samples of one batch have the same {what} {within:.0%} of the "
        f"time; well mixed, it would be {overall:.0%}."
    )
    return subject.finding("weak-shuffle", message, _FIX, epoch=window.first_epoch)


def _comparisons(subject: Subject) -> list[tuple[str, np.ndarray, np.ndarray, Window]]:
    """Where samples stood before, and where they stand in a window."""
    windows, found = subject.windows[:3], []
    if subject.identity.blind:
        return []
    if (subject.strict or subject.stated_source) and (rows := subject.source_ids) is not None:
        for window in windows:
            found.append(("the source", *matched(rows, subject.as_in_source(window)), window))
    else:
        for before, window in zip(windows, windows[1:2] if len(windows[0]) > 5000 else windows[1:]):
            ids = before.ids[:_MOST_SAMPLES], window.ids[:_MOST_SAMPLES]
            found.append((before.name, *matched(*ids), window))
    return [each for each in found if len(each[1]) >= max(2, min(len(each[3]), _MOST_SAMPLES) / 20)]


def _positions(
    subject: Subject, comparisons: list[tuple[str, np.ndarray, np.ndarray, Window]], by_design: bool
) -> Finding | None:
    if not comparisons:
        return None
    scores, kept, pairs, expected = [], 0, 0, 0.0
    for _, before, after, window in comparisons:
        ranks = np.empty(len(after))
        ranks[np.argsort(after)] = np.arange(len(after))
        scores.append(float(np.corrcoef(np.arange(len(after)), ranks)[0, 1]))
        groups = _groups(window, len(window))
        neighbours = np.flatnonzero(np.diff(before) == 1)
        kept += int((groups[after[neighbours]] == groups[after[neighbours + 1]]).sum())
        pairs += len(neighbours)
        expected += len(neighbours) * _pairs(np.bincount(groups)) / _pairs(np.array([len(window)]))
    reference, *_, window = comparisons[0]
    correlation = float(np.mean(scores))
    freedom = sum(len(each[1]) - 1 for each in comparisons)
    correlated = correlation**2 * freedom / 2 > chance.CONVINCING + 1
    together, usual = kept / max(pairs, 1), expected / max(pairs, 1)
    # A modest buffer over data that is stored in random order does no harm, so an audit waits
    # for batches that stay much the same.
    least = 0.05 if subject.strict or abs(correlation) > 0.9 else 0.25
    least = max(least, 0.08 * (not subject.strict), 3 * usual)
    clings = together >= least and chance.of_count(kept, pairs, usual) > chance.CONVINCING
    if subject.strict and correlated and abs(correlation) >= _CORRELATED:
        message = (
            f"a sample's position in {window.name} follows its position in {reference}: their "
            f"rank correlation is {correlation:.2f}, where a true permutation gives about 0."
        )
    elif clings and not by_design:
        message = (
            f"{together:.0%} of the samples that are neighbours in {reference} share a batch in "
            f"{window.name}; well mixed, it would be {usual:.1%}."
        )
    else:
        return None
    return subject.finding("weak-shuffle", message, _FIX, epoch=window.first_epoch)
