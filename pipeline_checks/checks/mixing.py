"""Whether a shuffle mixes as a true permutation would. Each test needs a large effect too."""

from __future__ import annotations

import dataclasses

import numpy as np

from pipeline_checks.checks import chance, labels
from pipeline_checks.checks.observed import KEY, Observed, Results
from pipeline_checks.checks.passes import Pass
from pipeline_checks.checks.tally import matched
from pipeline_checks.core.findings import Finding

_MOST_SAMPLES = 200_000
_GROUP = 32  # stands in for a batch where batches are too small to show anything
# The least effects. Each is several times what a full shuffle of a few hundred samples shows.
_CLUSTERED_LABELS = 0.1
_CLUSTERED_TARGETS = 0.25
_CORRELATED = 0.25
_TOGETHER_IF_ASSERTED = 0.05
# A modest buffer over data that is stored in random order does no harm, so the audit asks more.
_TOGETHER_IF_BARELY_MOVED = 0.08
_TOGETHER = 0.25


def _groups(each: Pass, length: int) -> np.ndarray:
    batches = each.batches[:length]
    return batches if length >= 4 * (batches[-1] + 1) else np.arange(length) // _GROUP


def _pairs(counts: np.ndarray) -> float:
    return float((counts * (counts - 1.0)).sum())


def mixing(observed: Observed) -> Results:
    each = observed.passes[0]
    if len(each) < 2:
        return
    by_design = labels.bucketed_by_length(observed, each)
    found = None
    for leaf in labels.label_leaves(observed) if not by_design else ():
        classes, continuous = labels.classes_of(leaf, each)
        groups = _groups(each, len(classes))
        by_design |= labels.grouped_on_purpose(classes, groups)
        if not by_design:
            found = found or _labels(observed, each, leaf.name, classes, groups, continuous)
    comparisons = _comparisons(observed)
    if not found and (found := _positions(observed, comparisons, by_design)):
        found = dataclasses.replace(found, is_warning=not observed.identity.is_confirmed)
    if found:
        yield found
    elif not comparisons and (observed.asserting or not labels.label_leaves(observed)):
        reason = "no sample could be followed from one epoch to the next."
        other = "epochs=2" if len(observed.passes) < 2 else KEY
        yield observed.unchecked("weak-shuffle", reason, "source=", other)


def _labels(
    observed: Observed,
    each: Pass,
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
        f"in {each.name}, two samples of one batch have the same {what} {within:.0%} of the "
        f"time; well mixed, it would be {overall:.0%}."
    )
    return observed.finding("weak-shuffle", message, epoch=each.first_epoch)


def _comparisons(observed: Observed) -> list[tuple[str, np.ndarray, np.ndarray, Pass]]:
    """Where samples stood before, and where they stand in a each."""
    passes, found = observed.passes[:3], []
    if not observed.identity.is_known:
        return []
    if observed.asserting or observed.source_ids is not None:
        stored = [(observed.in_stored_order(each), each) for each in passes]
        found = [("the source", *matched(*ids), each) for ids, each in stored if ids]
    if not found:
        for before, each in zip(passes, passes[1:2] if len(passes[0]) > 5000 else passes[1:]):
            ids = before.ids[:_MOST_SAMPLES], each.ids[:_MOST_SAMPLES]
            found.append((before.name, *matched(*ids), each))
    return [one for one in found if len(one[1]) >= max(2, min(len(one[3]), _MOST_SAMPLES) / 20)]


def _positions(
    observed: Observed, comparisons: list[tuple[str, np.ndarray, np.ndarray, Pass]], by_design: bool
) -> Finding | None:
    if not comparisons:
        return None
    scores, kept, pairs, expected = [], 0, 0, 0.0
    for _, before, after, each in comparisons:
        ranks = np.empty(len(after))
        ranks[np.argsort(after)] = np.arange(len(after))
        scores.append(float(np.corrcoef(np.arange(len(after)), ranks)[0, 1]))
        groups = _groups(each, len(each))
        neighbours = np.flatnonzero(np.diff(before) == 1)
        kept += int((groups[after[neighbours]] == groups[after[neighbours + 1]]).sum())
        pairs += len(neighbours)
        expected += len(neighbours) * _pairs(np.bincount(groups)) / _pairs(np.array([len(each)]))
    reference, *_, each = comparisons[0]
    correlation = float(np.mean(scores))
    freedom = sum(len(before) - 1 for _, before, _, _ in comparisons)
    correlated = correlation**2 * freedom / 2 > chance.CONVINCING + 1
    together, usual = kept / max(pairs, 1), expected / max(pairs, 1)
    least = _TOGETHER_IF_BARELY_MOVED if abs(correlation) > 0.9 else _TOGETHER
    least = max(_TOGETHER_IF_ASSERTED if observed.asserting else least, 3 * usual)
    clings = together >= least and chance.of_count(kept, pairs, usual) > chance.CONVINCING
    if observed.asserting and correlated and abs(correlation) >= _CORRELATED:
        message = (
            f"a sample's position in {each.name} follows its position in {reference}: their "
            f"rank correlation is {correlation:.2f}, where a true permutation gives about 0."
        )
    elif clings and not by_design:
        message = (
            f"{together:.0%} of the samples that are neighbours in {reference} share a batch in "
            f"{each.name}; well mixed, it would be {usual:.1%}."
        )
    else:
        return None
    return observed.finding("weak-shuffle", message, epoch=each.first_epoch)
