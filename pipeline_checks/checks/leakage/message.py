"""The finding for shared samples, which names and shows the first of them."""

from __future__ import annotations

import dataclasses

import numpy as np

from pipeline_checks.checks import evidence
from pipeline_checks.checks.identity import traced_ids
from pipeline_checks.checks.leakage.matches import Match, over_all_epochs
from pipeline_checks.checks.observed import Observed
from pipeline_checks.checks.tally import distinct
from pipeline_checks.core.display import count
from pipeline_checks.core.findings import Example, Finding, finding_of
from pipeline_checks.recording.epochs import Place, step_of

_SAME_SEED = " Where a loader makes the split, give both calls the same seed."
_NAMED = 3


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
