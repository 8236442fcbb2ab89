"""Whether the order, and the batches, change from epoch to epoch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.observed import KEY, MoreEpochs, Observed, Result, Results, suspect_for
from pipeline_checks.checks.passes import Pass, epochs_as_passes, names
from pipeline_checks.checks.tally import among, batch_signatures, distinct, matched, signature
from pipeline_checks.core.display import count
from pipeline_checks.core.findings import Finding, Unchecked

_LOOKED_AT = 10_000
_RECOGNISED = 0.05  # fewer samples that keep their place may do so by chance
_MOST_BATCHES = 0.9  # the short last batch, and its neighbours, may differ in a frozen order
_LONGEST_ROTATION = 1024  # one of each of ImageNet's classes in turn


def _alike(passes: list[Pass], same: Callable[[Pass, Pass], bool]) -> list[Pass]:
    """The largest group of passes that are the same as one of them."""
    groups = ([a, *(b for b in passes[i + 1 :] if same(a, b))] for i, a in enumerate(passes[:4]))
    return max(groups, key=len)


def _beyond_chance(group: list[Pass], passes: list[Pass], log_ways: float) -> bool:
    picking = 0 if len(group) == len(passes) else math.log(len(passes)) * len(group)
    return log_ways * (len(group) - 1) - picking >= chance.CONVINCING


def _in_stored_order(observed: Observed, each: Pass) -> bool:
    if observed.structure.shuffled is False or suspect_for(observed.structure, "unshuffled"):
        return True
    if (stored := observed.in_stored_order(each)) is not None:
        return np.array_equal(stored[1], stored[0][: len(each)])
    columns = [] if observed.is_traced else [each.ids]
    for leaf in observed.recording.per_sample:
        if leaf.scalar and leaf.numeric:
            columns.append(each.hashes(leaf.path))
    return any(
        (values[1:] >= values[:-1]).all() and chance.log_orders(values) > chance.CONVINCING
        for values in columns
    )


def _takes_turns(ids: np.ndarray) -> bool:
    """Labels that come in a fixed rotation say nothing about the samples behind them."""
    return any(
        np.array_equal(ids[p:], ids[:-p])
        for p in range(1, min(len(ids) // 2, _LONGEST_ROTATION + 1))
    )


def _unmoved(a: Pass, b: Pass) -> np.ndarray:
    return a.ids[: len(b)] == b.ids[: len(a)]


def _same_order(a: Pass, b: Pass) -> bool:
    """A transform that is applied now and then hides some samples, but moves none."""
    stayed = _unmoved(a, b)[:_LOOKED_AT]
    if stayed.all() or stayed.mean() < _RECOGNISED:
        return bool(stayed.all())
    return not among(b.ids[: len(stayed)][~stayed], a.ids).any()


def changing_order(observed: Observed) -> Results:
    passes = [each for each in observed.passes if len(each) * 2 >= len(observed.passes[0])]
    if len(passes) < 2 or (observed.recording.cut and not passes[1].is_complete):
        reason, needs = "no two whole passes were read", "more epochs= or max_seconds="
        yield from _by_structure(observed) or _unless_one_stream(observed, reason, needs)
        return
    identity, frozen = observed.identity, _alike(passes, _same_order)
    first = frozen[0]
    ways = min(chance.log_orders(first.ids[: len(each)][_unmoved(first, each)]) for each in frozen)
    rotates = not identity.is_known and len(frozen) > 1 and _takes_turns(first.ids)
    if rotates or (not identity.is_known and identity.is_all_content):
        reason = "every sample is new in each epoch, so orders cannot be compared."
        yield from _by_structure(observed) or [observed.unchecked("frozen-shuffle", reason, KEY)]
    elif len(frozen) > 1 and _beyond_chance(frozen, passes, ways):
        yield _frozen(observed, frozen)
    elif len(frozen) == len(passes):
        reason = f"{names(passes)} are alike, but too few samples differ to rule out chance."
        code = "frozen-shuffle"
        yield MoreEpochs(code, reason) if ways else observed.unchecked(code, reason, KEY)
    else:
        yield from _changing_batches(observed)
        if not observed.asserting and not any(each.is_complete for each in passes):
            yield from _by_structure(observed)


def _by_structure(observed: Observed) -> list[Result]:
    found: list[Result] = list(observed.proven("frozen-shuffle", "frozen-batches"))
    if observed.structure.shuffled is False and not observed.structure.permutes_batches:
        found.append(observed.finding("unshuffled", "nothing shuffles the samples."))
    return found[:1]


def _unless_one_stream(observed: Observed, reason: str, needs: str) -> list[Result]:
    """The epochs of a stream that has not come round yet differ, which is all that is asserted."""
    epochs = observed.recording.epochs
    if observed.asserting and len(epochs) > 1 and not epochs[1].fresh:
        return []
    return [Unchecked("frozen-shuffle", f"{reason}, so orders cannot be compared.", needs)]


def _frozen(observed: Observed, passes: list[Pass]) -> Finding:
    first = passes[0]
    what = f"{names(passes)} deliver all {count(len(first), 'sample')}"
    by_batch = any(observed.proven("frozen-batches")) and not any(observed.proven("frozen-shuffle"))
    if observed.structure.permutes_batches or by_batch:  # a few batches keep their order by chance
        code, how = "frozen-batches", "in the same batches"
    elif _in_stored_order(observed, first):
        code, how = "unshuffled", "in their stored order"
    else:
        code, how = "frozen-shuffle", "in the same order"
    found = observed.finding(code, f"{what} {how}.", epoch=passes[1].place(0).epoch)
    if observed.identity.is_confirmed:
        return found
    message = f"{found.message} That does no harm if the dataset draws each sample at random."
    return dataclasses.replace(found, message=message, is_warning=True)


def _batches_look_alike(first: Pass, sizes: np.ndarray) -> bool:
    """Whether samples are told apart so poorly that different batches may be equal."""
    if distinct(first.ids) >= len(first) / 2:
        return False
    batches = batch_signatures(first.ids, sizes)
    mixed = batch_signatures(np.random.default_rng(0).permutation(first.ids), sizes)
    return distinct(batches) < max(8, len(batches) / 2) or among(mixed, batches).mean() > 0.1


def _same_batches(steps: int, a: Pass, b: Pass) -> bool:
    ours, theirs = (batch_signatures(each.ids, each.run[0].sizes) for each in (a, b))
    again = among(theirs, ours)
    if signature(a.ids) == signature(b.ids):
        return bool(again.mean() >= _MOST_BATCHES)
    old, new = matched(a.ids, b.ids)
    if steps >= 8 and 3 * steps <= len(old) < 0.9 * len(a) and len(a) == len(b):
        # Where only some samples are recognised, it is enough that those stay together.
        moves = distinct(a.batches[old] * len(b) + b.batches[new])
        return moves == distinct(a.batches[old]) <= len(old) / 3
    # Batches that are drawn with replacement come again whole or not at all.
    touched = np.bincount(b.batches, among(b.ids, a.ids))[np.unique(b.batches)] > 0
    return bool(touched.mean() > 0.3 and again[touched].mean() >= _MOST_BATCHES)


def _changing_batches(observed: Observed) -> Results:
    passes = observed.passes
    if any(each.number for each in passes):
        passes = epochs_as_passes(observed.recording, observed.identity)
    sizes = passes[0].run[0].sizes
    sizes = sizes[sizes > 0]
    if min(len(passes), len(sizes), sizes.max()) < 2 or _batches_look_alike(passes[0], sizes):
        return
    frozen = _alike(passes, functools.partial(_same_batches, len(sizes)))
    ways = chance.log_arrangements(sizes) - sum(
        math.lgamma(times + 1) for times in np.unique(sizes, return_counts=True)[1].tolist()
    )
    message = f"{names(frozen)} put the same samples together in their {len(sizes):,} batches"
    if len(frozen) > 1 and _beyond_chance(frozen, passes, ways * 0.5):
        warns = not observed.identity.is_confirmed
        epoch = frozen[1].first_epoch
        yield observed.finding("frozen-batches", f"{message}.", epoch=epoch, is_warning=warns)
    elif len(frozen) == len(passes):
        yield MoreEpochs("frozen-batches", f"{message}, which may be chance.")
