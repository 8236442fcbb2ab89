"""Whether two splits share samples."""

from __future__ import annotations

import dataclasses

import numpy as np

from pipeline_checks.checks import evidence, sampled
from pipeline_checks.checks.identity import traced_ids
from pipeline_checks.checks.leakage import references
from pipeline_checks.checks.leakage.matches import Match, comparable, matches_of, over_all_epochs
from pipeline_checks.checks.observed import KEY, MORE_TIME, Observed, Result, Results, blamed
from pipeline_checks.checks.tally import distinct
from pipeline_checks.core.display import count, listing
from pipeline_checks.core.findings import Example, Finding, Unchecked, finding_of
from pipeline_checks.recording.epochs import Place, step_of

_CODE = "leakage"
_SAME_SEED = " Where a loader makes the split, give both calls the same seed."
_NAMED = 3


def leakage(a: Observed, b: Observed, names: tuple[str, str]) -> Results:
    """`b` is the split whose samples are counted."""
    result = _observe(a, b, names)
    splits = [s for s in a.structure.suspects if s.shared and _CODE in s.codes]
    others = {s.shared for s in b.structure.suspects if s.shared and _CODE in s.codes}
    common = next((suspect for suspect in splits if suspect.shared in others), None)
    if isinstance(result, Finding):
        suspects = [(a, s) for s in (common, *splits) if s]
        suspects += [(b, s) for s in b.structure.suspects if _CODE in s.codes]
        yield blamed(result, suspects[0][0].structure, suspects[0][1]) if suspects else result
    elif common:
        what = f"{listing(names)} are cut from one shuffle that is redone for each pass."
        yield blamed(Finding(_CODE, what), a.structure, common)
    elif result:
        yield result


def _best(matches: list[Match]) -> Match | None:
    found = (match for match in matches if match.count)
    return max(found, key=lambda match: (match.is_sure, match.count), default=None)


def _observe(a: Observed, b: Observed, names: tuple[str, str]) -> Result | None:
    if not (a.all_ids.readable and b.all_ids.readable):
        needs = MORE_TIME if a.recording.cut or b.recording.cut else ""
        return Unchecked(_CODE, "one of the two was not read.", needs)
    if a.recording.shortcut or b.recording.shortcut:
        return _observe_ids(a, b, names)
    matches = list(matches_of(a, b))
    if best := _best(matches):
        return finding(a, b, names, best)
    if a.recording.cut or b.recording.cut:
        return Unchecked(_CODE, "the part that was read shares nothing.", MORE_TIME)
    if any(match.is_decisive for match in matches):
        return None
    reason = "augmentation changes every sample, so none can match."
    if not comparable(a, b):
        reason = "the two have no inputs of the same name and type."
    return b.unchecked(_CODE, reason, KEY)


def _observe_ids(a: Observed, b: Observed, names: tuple[str, str]) -> Result | None:
    """Of one split or both, only some samples have been loaded."""
    matches = list(references.matches_of(a, b))
    if best := _best(matches):
        return finding(a.all_ids, b.all_ids, names, best)
    if a.readable and b.readable and (best := _best(list(matches_of(a, b)))):
        found = finding(a, b, names, best)
        return next(sampled.in_the_sample(a if a.recording.shortcut else b, [found]))
    is_whole = all(len(x.all_ids.recording.epochs) > x.all_ids.recording.cut for x in (a, b))
    if is_whole and any(match.is_decisive for match in matches):
        return None
    reason = "nothing but their values tells the samples apart, and those loaded share nothing."
    return Unchecked(_CODE, reason, MORE_TIME)


def _in_its_epoch(observed: Observed, position: int) -> tuple[int, int]:
    """From a position among all epochs' samples, to the epoch's index and a position there."""
    starts = np.cumsum([0, *(epoch.samples for epoch in observed.recording.epochs)])
    index = int(starts.searchsorted(position, "right")) - 1
    return index, position - int(starts[index])


def _locate(observed: Observed, position: int) -> tuple[Place, str | None]:
    index, position = _in_its_epoch(observed, position)
    epoch = observed.recording.epochs[index]
    return Place(index + 1, step_of(epoch.sizes, position)), epoch.sample_name(position)


def _example(observed: Observed, position: int) -> Example:
    index, position = _in_its_epoch(observed, position)
    return evidence.example_at(observed, position, index)


def finding(a: Observed, b: Observed, names: tuple[str, str], match: Match) -> Finding:
    positions = np.flatnonzero(match.shared)
    firsts = positions[np.sort(np.unique(match.theirs[positions], return_index=True)[1])]
    positions_of_pairs = [
        (at, int((match.ours == match.theirs[at]).argmax())) for at in firsts[:_NAMED].tolist()
    ]
    pairs = [(_locate(b, there), _locate(a, here)) for there, here in positions_of_pairs]
    (there, _), (here, _) = pairs[0]
    size, unit = distinct(match.theirs), "different sample"
    if match.is_stored and b.is_traced:
        size, unit = distinct(over_all_epochs(b, traced_ids)), "source row"
    message = (
        f"{match.count:,} of the {count(size, unit)} of {names[1]}, over all passes, "
        f"are also in {names[0]}. "
        f"The first comes at {there} of {names[1]} and at {here} of {names[0]}."
    )
    named = [
        theirs
        if ours is None or ours == theirs
        else f"{theirs}, which there is {ours.removeprefix('source ')}"
        for (_, theirs), (_, ours) in pairs
        if theirs
    ]
    if named:
        more = f"; and {match.count - len(named):,} more" if match.count > len(named) else ""
        message += f"\nShared: {'; '.join(named)}{more}."
    found = finding_of(
        "leakage", message, epoch=there.epoch, step=there.step, affected=match.count, total=size
    )
    fix = found.fix + _SAME_SEED if match.is_stored else found.fix
    examples = tuple(
        dataclasses.replace(example, caption=f"{name}: {example.caption}")
        for both in positions_of_pairs
        for name, split, position in zip(names[::-1], (b, a), both)
        for example in [_example(split, position)]
    )
    return dataclasses.replace(found, fix=fix, is_warning=not match.is_sure, examples=examples)
