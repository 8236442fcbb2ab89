"""Whether two splits share samples: by key, by source row, by stored input, or as delivered."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline_checks.adapters.origin import Origin
from pipeline_checks.checks import chance
from pipeline_checks.checks.identity import View, traced_ids
from pipeline_checks.checks.observed import KEY, Observed, Result, Results, blamed
from pipeline_checks.checks.tally import among, distinct, matched
from pipeline_checks.checks.values import evidence
from pipeline_checks.core.display import count, listing
from pipeline_checks.core.findings import Example, Finding, Unchecked, finding_of
from pipeline_checks.recording.data import Epoch, Leaf, Place, step_of
from pipeline_checks.recording.information import Information, enough_bits
from pipeline_checks.recording.inputs import Inputs, inputs_of, stored_fingerprints

_CODE = "leakage"
_SAME_SEED = " Where a loader makes the split, give both calls the same seed."
_PLACEHOLDER = 0.2  # a sample that fills this share of its split stands for missing data
_FEWEST_PLACEHOLDERS = 8
_NAMED = 3


@dataclass(frozen=True)
class _Match:
    """One way of comparing the splits. The arrays go over all their epochs."""

    ours: np.ndarray
    theirs: np.ndarray
    shared: np.ndarray
    """For each of `theirs`, whether it is surely among `ours`."""
    is_decisive: bool
    """Augmentation cannot have hidden a shared sample."""
    is_stored: bool = False
    is_sure: bool = True

    @property
    def count(self) -> int:
        return distinct(self.theirs[self.shared])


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
        message = f"{listing(names)} are cut from one shuffle that is redone for each pass."
        yield blamed(Finding(_CODE, message), a.structure, common)
    elif result:
        yield result


def _observe(a: Observed, b: Observed, names: tuple[str, str]) -> Result | None:
    if not (a.readable and b.readable):
        needs = "more max_seconds=" if a.recording.cut or b.recording.cut else ""
        return Unchecked(_CODE, "one of the two was not read.", needs)
    matches = list(_matches(a, b))
    best = max(matches, key=lambda m: (m.is_sure and m.count > 0, m.count), default=None)
    if best and best.count:
        return _finding(a, b, names, best)
    if a.recording.cut or b.recording.cut:
        return Unchecked(_CODE, "the part that was read shares nothing.", "more max_seconds=")
    if any(match.is_decisive for match in matches):
        return None
    reason = "augmentation changes every sample, so none can match."
    if not _comparable(a, b):
        reason = "the two have no inputs of the same name and type."
    return b.unchecked(_CODE, reason, KEY)


def _matches(a: Observed, b: Observed) -> Iterator[_Match]:
    if a.recording.keyed and b.recording.keyed and (a.asserting or _keys_are_global(a, b)):
        yield _exactly(_all(a, lambda epoch: epoch.ids), _all(b, lambda epoch: epoch.ids))
        return
    ways = (_as_delivered, _by_id_leaf, _by_rows, _by_stored_inputs)
    yield from filter(None, (way(a, b) for way in ways))


def _all(observed: Observed, view: View) -> np.ndarray:
    return np.concatenate([view(epoch) for epoch in observed.recording.epochs if epoch.samples])


def _exactly(ours: np.ndarray, theirs: np.ndarray) -> _Match:
    return _Match(ours, theirs, among(theirs, ours), is_decisive=True)


def _keys_are_global(a: Observed, b: Observed) -> bool:
    """Two data sets may each number their samples from 0."""
    ours, theirs = a.recording.epochs[0], b.recording.epochs[0]
    here, there = matched(ours.ids, theirs.ids)
    for leaf in a.labels:
        if leaf.path in theirs.columns and len(here) and not leaf.real:
            return bool((ours.of([leaf.path])[here] == theirs.of([leaf.path])[there]).mean() > 0.95)
    return not all(epoch.ids.max() < epoch.samples for epoch in (ours, theirs))


def _is_alike(leaf: Leaf, other: Leaf | None) -> bool:
    if other is None:
        return False
    paddings = (other.padding, leaf.padding)
    if paddings[0] != paddings[1] and any(padding and padding.bits for padding in paddings):
        return False
    return (leaf.shape == other.shape == ()) or leaf.dtype == other.dtype


def _comparable(a: Observed, b: Observed) -> list[Leaf]:
    """The leaves of `b` by which a sample of it would be known in `a`: its inputs."""
    ours, first = {leaf.path: leaf for leaf in a.recording.per_sample}, b.recording.epochs[0]

    def numbers_the_rows(leaf: Leaf) -> bool:
        is_integer = leaf.shape == () and leaf.dtype.startswith(("int", "uint"))
        return is_integer and distinct(first.columns[leaf.path].hashes) == first.samples

    shared = [leaf for leaf in b.recording.per_sample if _is_alike(leaf, ours.get(leaf.path))]
    inputs = [leaf for leaf in b.inputs if _is_alike(leaf, ours.get(leaf.path))]
    if sum(not leaf.scalar for leaf in inputs) < sum(not leaf.scalar for leaf in b.inputs):
        return []
    if any(not leaf.scalar or leaf.real or not leaf.numeric for leaf in inputs):
        return [leaf for leaf in inputs if not numbers_the_rows(leaf)]  # each split counts from 0
    return shared if len(shared) == len(b.recording.per_sample) else []


def _as_delivered(a: Observed, b: Observed) -> _Match | None:
    if not (leaves := _comparable(a, b)):
        return None
    paths = [leaf.path for leaf in leaves]

    def view(epoch: Epoch) -> np.ndarray:
        return epoch.of(paths)

    ours, theirs = _all(a, view), _all(b, view)
    if (shared := among(theirs, ours)).any():
        shared &= _beyond_chance(a, b, ours, theirs, _bits(b, leaves))
    return _Match(ours, theirs, shared, not any(_always_new(each, view) for each in (a, b)))


def _by_id_leaf(a: Observed, b: Observed) -> _Match | None:
    """Where `a` is augmented, its id leaf, if that does not just number each split from 0."""
    identity, epochs = a.by_content.identity, [each.recording.epochs[0] for each in (a, b)]
    paths = list(identity.paths)
    if not paths or identity.is_all_content or not set(paths) <= epochs[1].columns.keys():
        return None
    for path in set(paths) - a.label_paths:
        values = [epoch.of([path]) for epoch in epochs]
        if all(each.max() < max(2 * len(each), 2) and each.min() < 2 for each in values):
            return None
    if not identity.is_unique:
        return None
    return _exactly(_all(a, lambda epoch: epoch.of(paths)), _all(b, lambda epoch: epoch.of(paths)))


def _owned_rows(origin: Origin, ids: np.ndarray, owners: list[object]) -> np.ndarray:
    """Ids that are equal for one row of one object, in whichever pipeline it is read."""
    numbers = []
    for store in origin.stores:
        owner = store if store.owner is None else store.owner
        if not any(owner is known for known in owners):
            owners.append(owner)
        numbers.append(next(n for n, known in enumerate(owners) if known is owner))
    return origin.renumbered(ids, np.array(numbers))


def _by_rows(a: Observed, b: Observed) -> _Match | None:
    if a.origin is None or b.origin is None:
        return None
    owners: list[object] = []

    def view(epoch: Epoch) -> np.ndarray:
        assert epoch.origin is not None
        return _owned_rows(epoch.origin, traced_ids(epoch), owners)

    ours, theirs = _all(a, view), _all(b, view)
    one_source = len(owners) < len(a.origin.stores) + len(b.origin.stores)
    # Rows that are only indices may be looked up in other data by each split.
    is_data = all(store.owner is not None for store in b.origin.stores)
    is_data = is_data and a.identity.is_confirmed and b.identity.is_confirmed
    return _confirmed(a, b, _Match(ours, theirs, among(theirs, ours), one_source, True, is_data))


def _stored(epoch: Epoch) -> np.ndarray:
    found = stored_fingerprints(epoch)
    assert found is not None
    return found


def _inputs(epoch: Epoch) -> Inputs | None:
    """None where the stored inputs were fingerprinted on their way, or cannot be read."""
    if epoch.origin is None or epoch.stored is not None:
        return None
    return inputs_of(epoch.origin, traced_ids(epoch))


def _has_stored_inputs(observed: Observed) -> bool:
    epochs = observed.recording.epochs
    usable = observed.is_traced or epochs[0].stored is not None
    return usable and all(stored_fingerprints(epoch) is not None for epoch in epochs)


def _by_stored_inputs(a: Observed, b: Observed) -> _Match | None:
    """The files, rows or records that the samples are made from, before any augmentation."""
    if not (_has_stored_inputs(a) and _has_stored_inputs(b)):
        return None
    ours, theirs = _all(a, _stored), _all(b, _stored)
    here, there = (_inputs(each.recording.epochs[0]) for each in (a, b))
    if (shared := among(theirs, ours)).any():
        bits = _bits(b, b.inputs)  # a blank picture is a long file, and noise is no content
        if there and b.recording.same_stores:
            bits = np.minimum(bits, _all(b, lambda epoch: (_inputs(epoch) or there).bits))
        shared &= _beyond_chance(a, b, ours, theirs, bits)
    forms = [inputs.form if inputs else None for inputs in (here, there)]
    is_decisive = forms[0] == forms[1] and not any(_always_new(each, _stored) for each in (a, b))
    guessed = any(store.guessed for x in (a, b) if x.origin for store in x.origin.stores)
    is_data = forms[0] == "files" or (None not in forms and not guessed)
    return _confirmed(a, b, _Match(ours, theirs, shared, is_decisive, True, is_data))


def _confirmed(a: Observed, b: Observed, match: _Match) -> _Match | None:
    """One stored row may give each split another sample, such as another step of a user's history.

    Labels settle it. Without them, only a split that is shared in full may be of that design.
    """
    if not match.shared.any():
        return match
    _, here, there = np.intersect1d(match.ours, match.theirs[match.shared], return_indices=True)
    there, is_sure = np.flatnonzero(match.shared)[there], match.is_sure or not match.shared.all()
    for leaf in b.labels:
        other = a.recording.leaves.get(leaf.path)
        if other and leaf.scalar and other.scalar and other.path in a.recording.epochs[0].columns:
            ours, theirs = (_all(x, lambda e, p=leaf.path: e.of([p])) for x in (a, b))  # type: ignore[misc]
            agree = float((ours[here] == theirs[there]).mean())
            if agree < 0.9 and match.shared.mean() > 0.9 and not match.is_sure:
                return None
            is_sure = is_sure or (agree >= 0.9 and distinct(theirs[there]) > 1)
    return _Match(match.ours, match.theirs, match.shared, match.is_decisive, True, is_sure)


def _always_new(observed: Observed, view: View) -> bool:
    first, *later = observed.recording.epochs
    if not later or not later[0].samples:
        return False
    if not later[0].fresh:  # a stream has only shown it if some of its samples came again
        again = observed.is_traced and among(traced_ids(later[0]), traced_ids(first))
        return bool(np.any(again)) and among(view(later[0])[again], view(first)).mean() < 0.05
    return among(view(later[0]), view(first)).mean() < 0.05


def _bits(observed: Observed, leaves: list[Leaf]) -> np.ndarray:
    """For each sample of every epoch, how much it would take for another to equal it."""
    information = Information(observed.recording.epochs[0].kept)

    def view(epoch: Epoch) -> np.ndarray:
        bits = np.zeros(epoch.samples)
        for leaf in leaves:
            bits += information.bits(leaf, epoch.columns[leaf.path].changes)
        return bits

    return _all(observed, view)


def _beyond_chance(
    a: Observed, b: Observed, ours: np.ndarray, theirs: np.ndarray, bits: np.ndarray
) -> np.ndarray:
    """For each of `theirs`, whether a match would be no coincidence."""
    here, there = ours[: a.recording.epochs[0].samples], theirs[: b.recording.epochs[0].samples]
    values, times = np.unique(there, return_counts=True)
    placeholders = values[times > max(_FEWEST_PLACEHOLDERS, _PLACEHOLDER * len(there))]
    is_rich = bits >= enough_bits(len(there) * len(ours) / len(b.recording.epochs))
    return (is_rich & ~among(theirs, placeholders)) | _too_many(b, here, there)


def _too_many(b: Observed, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether the splits share far more than each shares within itself (Good and Turing)."""
    times = np.unique(ours, return_counts=True)[1]
    identical = float(times[times > 1].sum())
    lone_number = len(leaves := b.recording.per_sample) == 1 and leaves[0].scalar
    if lone_number and not identical and distinct(theirs) == len(theirs) > 1:
        return True  # they are ids
    usual = min(1.0, max(identical + 2 * identical**0.5, 1) / len(ours))
    hits = int(among(theirs, ours).sum())
    large = hits >= min(2 * usual, (1 + usual) / 2) * len(theirs)
    # Copies of one sample all match or all fail, so they are one piece of evidence.
    different = np.unique(theirs)
    surprise = chance.of_count(int(among(different, ours).sum()), len(different), usual)
    return large and surprise > chance.CONVINCING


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


def _finding(a: Observed, b: Observed, names: tuple[str, str], match: _Match) -> Finding:
    positions = np.flatnonzero(match.shared)
    firsts = positions[np.sort(np.unique(match.theirs[positions], return_index=True)[1])]
    positions_of_pairs = [
        (at, int((match.ours == match.theirs[at]).argmax())) for at in firsts[:_NAMED].tolist()
    ]
    pairs = [(_locate(b, there), _locate(a, here)) for there, here in positions_of_pairs]
    (there, _), (here, _) = pairs[0]
    total = count(distinct(match.theirs), "different sample")
    if match.is_stored and b.is_traced:
        total = count(distinct(_all(b, traced_ids)), "source row")
    message = (
        f"{match.count:,} of the {total} of {names[1]}, over all passes, are also in {names[0]}. "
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
    found = finding_of(_CODE, message, epoch=there.epoch, step=there.step)
    fix = found.fix + _SAME_SEED if match.is_stored else found.fix
    examples = tuple(
        dataclasses.replace(example, caption=f"{name}: {example.caption}")
        for both in positions_of_pairs
        for name, split, position in zip(names[::-1], (b, a), both)
        for example in [_example(split, position)]
    )
    return dataclasses.replace(found, fix=fix, is_warning=not match.is_sure, examples=examples)
