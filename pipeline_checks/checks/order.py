"""Whether the order, and the batches, change from epoch to epoch."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.passes import Window, epochs_as_windows, names
from pipeline_checks.checks.subject import KEY, MoreEpochs, Results, Subject, suspect_for
from pipeline_checks.checks.tally import among, batch_signatures, distinct, matched, signature
from pipeline_checks.display import count
from pipeline_checks.findings import Finding, Unchecked

_LOOKED_AT = 10_000
_RECOGNISED = 0.05
_RESHUFFLE = "draw a new permutation of the samples at the start of each epoch."
_MIX = "shuffle the samples before they are cut into batches, anew for each epoch."


def _alike(windows: list[Window], same: Callable[[Window, Window], bool]) -> list[Window]:
    """The largest group of windows that are the same as one of them."""
    groups = ([a, *(b for b in windows[i + 1 :] if same(a, b))] for i, a in enumerate(windows[:4]))
    return max(groups, key=len)


def _beyond_chance(group: list[Window], windows: list[Window], log_ways: float) -> bool:
    picking = 0 if len(group) == len(windows) else math.log(len(windows)) * len(group)
    return log_ways * (len(group) - 1) - picking >= chance.CONVINCING


def _in_stored_order(subject: Subject, window: Window) -> bool:
    if subject.structure.shuffled is False or suspect_for(subject.structure, "unshuffled"):
        return True
    if (rows := subject.source_ids) is not None:
        return np.array_equal(subject.as_in_source(window), rows[: len(window)])
    columns = [window.ids]
    for leaf in subject.recording.per_sample:
        if leaf.scalar and leaf.numeric:
            columns.append(window.hashes(leaf.path))
    return any(
        (values[1:] >= values[:-1]).all() and chance.log_orders(values) > chance.CONVINCING
        for values in columns
    )


def _takes_turns(ids: np.ndarray) -> bool:
    """Labels that come in a fixed rotation say nothing about the samples behind them."""
    return any(np.array_equal(ids[p:], ids[:-p]) for p in range(1, min(len(ids) // 2, 1025)))


def changing_order(subject: Subject) -> Results:
    windows = [w for w in subject.windows if len(w) * 2 >= len(subject.windows[0])]
    identity = subject.identity
    if len(windows) < 2 or (subject.recording.cut and not windows[1].whole):
        yield from _order_by_structure(subject)
        return

    def unmoved(a: Window, b: Window) -> np.ndarray:
        return a.ids[: len(b)] == b.ids[: len(a)]

    def same_order(a: Window, b: Window) -> bool:
        """A transform that is applied now and then hides some samples, but moves none."""
        stayed = unmoved(a, b)[:_LOOKED_AT]
        if stayed.all() or stayed.mean() < _RECOGNISED:
            return bool(stayed.all())
        return not among(b.ids[: len(stayed)][~stayed], a.ids).any()

    frozen = _alike(windows, same_order)
    first = frozen[0]
    ways = min(chance.log_orders(first.ids[: len(each)][unmoved(first, each)]) for each in frozen)
    if identity.blind and (identity.whole or (len(frozen) > 1 and _takes_turns(frozen[0].ids))):
        yield from _order_by_structure(subject, "every sample is new in each epoch", KEY)
    elif len(frozen) > 1 and _beyond_chance(frozen, windows, ways):
        yield _frozen(subject, frozen)
    elif len(frozen) == len(windows):
        reason = f"{names(windows)} are alike, but too few samples differ to rule out chance."
        yield (
            MoreEpochs("frozen-shuffle", reason)
            if ways
            else Unchecked("frozen-shuffle", reason, KEY)
        )
    else:
        yield from _changing_batches(subject)
        if not subject.strict and not any(window.whole for window in windows):
            yield from _order_by_structure(subject, needs="")


def _order_by_structure(
    subject: Subject,
    reason: str = "no two whole passes were read",
    needs: str = "more epochs= or max_seconds=",
) -> Results:
    found = list(subject.proven("frozen-shuffle", "frozen-batches"))
    if subject.structure.shuffled is False and not subject.structure.permutes_batches:
        found.append(subject.finding("unshuffled", "nothing shuffles the samples.", _RESHUFFLE))
    stream = len(subject.recording.epochs) > 1 and not subject.recording.epochs[1].fresh
    if found:
        yield found[0]
    elif needs and not (subject.strict and stream and needs != KEY):
        yield Unchecked("frozen-shuffle", f"{reason}, so orders cannot be compared.", needs)


def _frozen(subject: Subject, windows: list[Window]) -> Finding:
    first = windows[0]
    what = f"{names(windows)} deliver all {count(len(first), 'sample')}"
    epoch = windows[1].place(0).epoch
    by_batch = any(subject.proven("frozen-batches")) and not any(subject.proven("frozen-shuffle"))
    if subject.structure.permutes_batches or by_batch:  # a few batches keep their order by chance
        return subject.finding("frozen-batches", f"{what} in the same batches.", _MIX, epoch=epoch)
    if _in_stored_order(subject, first):
        fix = f"{_RESHUFFLE} If the code does, check that the shuffled result is the one used."
        return subject.finding("unshuffled", f"{what} in their stored order.", fix, epoch=epoch)
    fix = f"{_RESHUFFLE} A fixed seed must be combined with the epoch's number."
    return subject.finding("frozen-shuffle", f"{what} in the same order.", fix, epoch=epoch)


def _changing_batches(subject: Subject) -> Results:
    windows = subject.windows
    if any(window.number for window in windows):
        windows = epochs_as_windows(subject.recording, subject.identity)
    sizes = windows[0].run[0].sizes
    sizes = sizes[sizes > 0]
    if len(windows) < 2 or len(sizes) < 2 or sizes.max() < 2:
        return
    signatures = {id(w): batch_signatures(w.ids, w.run[0].sizes) for w in windows}
    first = signatures[id(windows[0])]
    if distinct(windows[0].ids) < len(windows[0]) / 2:
        # Samples are told apart so poorly that different batches may look alike.
        mixed = np.random.default_rng(0).permutation(windows[0].ids)
        if (
            distinct(first) < max(8, len(first) / 2)
            or among(batch_signatures(mixed, sizes), first).mean() > 0.1
        ):
            return

    def same_batches(a: Window, b: Window) -> bool:
        again = among(signatures[id(b)], signatures[id(a)])
        if signature(a.ids) == signature(b.ids):
            return bool(again.mean() >= 0.9)
        old, new = matched(a.ids, b.ids)
        if len(sizes) >= 8 and 3 * len(sizes) <= len(old) < 0.9 * len(a) and len(a) == len(b):
            # Where only some samples are recognised, it is enough that those stay together.
            moves = distinct(a.batches[old] * len(b) + b.batches[new])
            return moves == distinct(a.batches[old]) <= len(old) / 3
        # Batches that are drawn with replacement come again whole or not at all.
        touched = np.bincount(b.batches, among(b.ids, a.ids))[np.unique(b.batches)] > 0
        return bool(touched.mean() > 0.3 and again[touched].mean() >= 0.9)

    frozen = _alike(windows, same_batches)
    ways = chance.log_arrangements(sizes) - sum(
        math.lgamma(times + 1) for times in np.unique(sizes, return_counts=True)[1].tolist()
    )
    message = f"{names(frozen)} put the same samples together in their {len(sizes):,} batches."
    if len(frozen) > 1 and _beyond_chance(frozen, windows, ways * 0.5):
        yield subject.finding("frozen-batches", message, _MIX, epoch=frozen[1].first_epoch)
    elif len(frozen) == len(windows):
        yield MoreEpochs("frozen-batches", f"{message[:-1]}, which may be chance.")
