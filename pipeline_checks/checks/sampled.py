"""The checks of one pipeline, where all its ids were read but only some of its values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from pipeline_checks.checks import chance, coverage, determinism, labels, mixing, order
from pipeline_checks.checks.identity import traced_ids
from pipeline_checks.checks.observed import MORE_TIME, Observed, Result, Results
from pipeline_checks.checks.tally import distinct, matched
from pipeline_checks.core.findings import Finding, Unchecked

_REPEATS = ("duplicate-samples", "collapsed-sampler")
_CLUSTERED = 0.1  # as for the labels within a batch
_FEWEST_PAIRS = 30


def in_the_sample(observed: Observed, results: Iterable[Result]) -> Results:
    """The steps and counts of a random sample are not those of the pipeline."""
    shortcut = observed.recording.shortcut
    for result in results:
        if isinstance(result, Finding) and shortcut and shortcut.is_random:
            message = f"in a random sample, read by itself: {result.message}"
            yield dataclasses.replace(result, message=message, epoch=None, step=None)
        else:
            yield result


def of_values(check: Callable[[Observed], Iterable[Result]]) -> Callable[[Observed], Results]:
    return lambda observed: in_the_sample(observed, check(observed))


def unless_rows_are_kept(observed: Observed, code: str) -> Results:
    shortcut = observed.recording.shortcut
    if shortcut and (stage := shortcut.left_out.may_drop):
        reason = f"{stage} could drop samples. It was only run on some batches, and dropped none."
        yield Unchecked(code, reason, MORE_TIME)


def unless_all_epochs_were_read(observed: Observed) -> Results:
    """Without `steps_per_epoch` each epoch starts afresh, so two show that the data lasts."""
    shortcut, recording = observed.recording.shortcut, observed.all_ids.recording
    epochs = len(recording.epochs)
    if shortcut and recording.steps_per_epoch and epochs < shortcut.epochs:
        yield Unchecked("runs-out", f"time ran out after {epochs} epochs.", MORE_TIME)
    elif recording.cut and not shortcut:
        yield Unchecked("runs-out", f"time ran out in epoch {epochs}.", MORE_TIME)


def epoch_coverage(observed: Observed, allow_dropped: int = 0) -> Results:
    whole = observed.all_ids
    for result in coverage.coverage(whole, allow_dropped):
        yield result if whole is observed else _unless_drawn_by_design(whole, result)
    if whole is observed:
        return
    yield from unless_rows_are_kept(observed, "missing-samples")
    first = observed.recording.epochs[0]
    if observed.readable and distinct(traced_ids(first)) == first.samples:
        # Several ids may give one sample, which only the values show.
        hints = dataclasses.replace(observed.hints, size=None, source=None)
        found = coverage.coverage(dataclasses.replace(observed, hints=hints))
        repeats = (each for each in found if each.code in _REPEATS)
        yield from in_the_sample(observed, repeats)


def _unless_drawn_by_design(whole: Observed, result: Result) -> Result:
    """Without all the labels, a sampler that balances classes looks like one that repeats."""
    is_plain = whole.structure.once or whole.asserting or not whole.training
    if not isinstance(result, Finding) or result.at is not None or is_plain:
        return result
    return dataclasses.replace(result, is_warning=True)


def changing_order(observed: Observed) -> Results:
    return order.changing_order(observed.all_ids)


def stable_order(observed: Observed) -> Results:
    of_all = (
        [] if observed.all_ids is observed else list(determinism.stable_order(observed.all_ids))
    )
    if of_all or not observed.readable:
        yield from of_all
    else:
        yield from in_the_sample(observed, determinism.stable_order(observed))


def good_mixing(observed: Observed) -> Results:
    shortcut = observed.recording.shortcut
    if shortcut is None:
        yield from mixing.mixing(observed)
        return
    found = [
        r for r in mixing.mixing(observed.all_ids) if isinstance(r, Finding) or observed.asserting
    ]
    if not observed.structure.once and not observed.asserting:  # it may group samples by length
        found = [dataclasses.replace(r, is_warning=True) for r in found if isinstance(r, Finding)]
    if found or not observed.readable:
        yield from found
    else:
        yield from _labels_cluster(observed) if shortcut.is_random else mixing.mixing(observed)


def _labels_cluster(observed: Observed) -> Results:
    """Whether sampled neighbours in the real first epoch have one label too often."""
    each, real = observed.passes[0], observed.all_ids.passes[0]
    positions, in_sample = matched(real.ids, each.column(traced_ids))
    # Separate pairs, from different batches: a sampler may fill a batch from a few classes.
    first = np.arange(0, len(positions) - 1, 2)
    first = first[real.batches[positions[first]] != real.batches[positions[first + 1]]]
    for leaf in labels.label_leaves(observed) if len(first) >= _FEWEST_PAIRS else ():
        classes = labels.classes_of(leaf, each)[0][in_sample]
        same = int((classes[first] == classes[first + 1]).sum())
        usual = float(((np.bincount(classes) / len(classes)) ** 2).sum())
        is_large = same / len(first) - usual > _CLUSTERED * (1 - usual)
        if is_large and chance.of_count(same, len(first), usual) > chance.CONVINCING:
            gap = int(np.median(positions[first + 1] - positions[first]))
            message = (
                f"in {real.name}, samples that come about {gap:,} apart are alike in {leaf.name} "
                f"{same / len(first):.0%} of the time; well mixed, it would be {usual:.0%}."
            )
            is_sure = observed.structure.once
            yield observed.finding("weak-shuffle", message, epoch=1, is_warning=not is_sure)
            return
