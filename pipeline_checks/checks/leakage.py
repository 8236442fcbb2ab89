"""Whether two splits share samples."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.subject import KEY, Results, Subject, blamed
from pipeline_checks.checks.tally import among, distinct, matched
from pipeline_checks.display import count
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.data import Epoch, Leaf, Place, Recording, step_of
from pipeline_checks.recording.information import bits_per_value, enough_bits
from pipeline_checks.recording.inputs import inputs_of
from pipeline_checks.recording.layout import is_label

_SPLIT_FIRST = "split the data once, before any shuffle, oversampling or windowing."
View = Callable[[Epoch], np.ndarray]


def _all(subject: Subject, view: View) -> np.ndarray:
    return np.concatenate([view(epoch) for epoch in subject.recording.epochs])


def _comparable(a: Recording, b: Recording) -> list[Leaf]:
    """The leaves of `b` by which a sample of it would be known in `a`: its inputs."""
    ours = {leaf.path: leaf for leaf in a.per_sample}

    def alike(leaf: Leaf) -> bool:
        other = ours.get(leaf.path)
        if other is None or (
            other.padding != leaf.padding
            and any(p and p.bits for p in (other.padding, leaf.padding))
        ):
            return False
        return (leaf.shape == other.shape == ()) or leaf.dtype == other.dtype

    def row_number(leaf: Leaf) -> bool:
        values = b.epochs[0].columns[leaf.path].hashes
        return (
            leaf.shape == ()
            and leaf.dtype.startswith(("int", "uint"))
            and distinct(values) == len(values)
        )

    if not all(alike(leaf) for leaf in b.per_sample if not leaf.scalar and not is_label(leaf.path)):
        return []
    shared = [leaf for leaf in b.per_sample if alike(leaf)]
    inputs = [leaf for leaf in shared if not is_label(leaf.path)]
    if any(not leaf.scalar or leaf.real or not leaf.numeric for leaf in inputs):
        # Each split may number its own rows from 0.
        return [leaf for leaf in inputs if not row_number(leaf)]
    return shared if len(shared) == len(b.per_sample) else []


def _keys_are_global(a: Subject, b: Subject) -> bool:
    """Two data sets may each number their samples from 0."""
    ours, theirs = a.recording.epochs[0], b.recording.epochs[0]
    here, there = matched(ours.ids, theirs.ids)
    for path in ours.columns.keys() & theirs.columns.keys():
        if is_label(path) and len(here) and not a.recording.leaves[path].real:
            return bool((ours.of([path])[here] == theirs.of([path])[there]).mean() > 0.95)
    return not all(
        epoch.samples > 0 and epoch.ids.max() < epoch.samples for epoch in (ours, theirs)
    )


def leakage(a: Subject, b: Subject, names: tuple[str, str]) -> Results:
    """`b` is the split whose samples are counted."""
    if all(each.recording.epochs[0].samples and not each.recording.fault for each in (a, b)):
        found = list(_observe(a, b, names))
    else:
        found = [
            Unchecked(
                "leakage",
                "one of the two was not read.",
                "more max_seconds=, or the mended pipeline,",
            )
        ]
    splits = [s for s in a.structure.suspects if s.shared and "leakage" in s.codes]
    others = {s.shared for s in b.structure.suspects if s.shared and "leakage" in s.codes}
    common = next((suspect for suspect in splits if suspect.shared in others), None)
    if found and isinstance(found[0], Finding):
        suspects = [(a, s) for s in (common, *splits) if s]
        suspects += [(b, s) for s in b.structure.suspects if "leakage" in s.codes]
        yield blamed(found[0], suspects[0][0].structure, suspects[0][1]) if suspects else found[0]
    elif common and found:  # reading left it open
        message = (
            f"{names[0]} and {names[1]} are cut from one shuffle that is redone for each pass."
        )
        yield blamed(Finding("leakage", message), a.structure, common)
    else:
        yield from found


def _observe(a: Subject, b: Subject, names: tuple[str, str]) -> Results:
    keyed = a.recording.keyed and b.recording.keyed and (a.strict or _keys_are_global(a, b))
    leaves = [] if keyed else _comparable(a.recording, b.recording)
    if not keyed and not leaves:
        yield from _by_inputs(a, b, names, "the two have no inputs of the same name and type.")
        return
    paths = [leaf.path for leaf in leaves]
    view: View = (lambda epoch: epoch.ids) if keyed else (lambda epoch: epoch.of(paths))
    ours, theirs = _all(a, view), _all(b, view)
    shared = among(theirs, ours)
    if shared.any() and not keyed:
        shared &= (_telling(b, leaves, len(ours)) & ~_common(b, view)) | _too_many(a, b, view)
    if not shared.any() and not keyed and (by_id := _by_id_leaf(a, b)):
        view = by_id
        ours, theirs = _all(a, view), _all(b, view)
        shared = among(theirs, ours)
    if shared.any():
        first = theirs[shared.argmax()]
        here, there = _place(a, view, first), _place(b, view, first)
        yield Finding(
            "leakage",
            f"{distinct(theirs[shared]):,} of the {distinct(theirs):,} different samples of "
            f"{names[1]}, over all passes, are also in {names[0]}. "
            f"The first comes at {there} of {names[1]} and at {here} of {names[0]}.",
            _SPLIT_FIRST,
            epoch=there.epoch,
            step=there.step,
        )
    elif a.recording.cut or b.recording.cut:
        yield Unchecked("leakage", "the part that was read shares nothing.", "more max_seconds=")
    elif not keyed and not _by_id_leaf(a, b) and any(_always_new(each, view) for each in (a, b)):
        yield from _by_inputs(a, b, names, "augmentation changes every sample, so none can match.")


def _by_inputs(a: Subject, b: Subject, names: tuple[str, str], reason: str) -> Results:
    """Where the samples cannot be compared, the rows or files that they are made from may be."""
    first, second = _inputs(a), _inputs(b)
    if not (first and second and (leaves := _comparable(first.recording, second.recording))):
        yield Unchecked("leakage", reason, KEY)
        return

    def view(epoch: Epoch) -> np.ndarray:
        return epoch.of([leaf.path for leaf in leaves])

    ours, theirs = _all(first, view), _all(second, view)
    once = np.zeros(len(theirs), bool)  # a blank file is long, but seldom alone
    once[matched(theirs, ours)[0]] = True
    sure = (once & _telling(second, leaves, len(ours))) | _too_many(first, second, view)
    if len(rows := np.flatnonzero(among(theirs, ours) & sure)):
        yield Finding(
            "leakage",
            f"{len(rows):,} of the {count(len(theirs), 'source row')} of {names[1]} are also in "
            f"the source of {names[0]}. The first is row {rows[0]}, which there is row "
            f"{(ours == theirs[rows[0]]).argmax()}.",
            _SPLIT_FIRST + " Where a loader makes the split, give both calls the same seed.",
        )


def _inputs(subject: Subject) -> Subject | None:
    if subject.recording.cut or subject.size is None or subject.start is None:
        return None
    return Subject(found) if (found := inputs_of(subject.start)) else None


def _always_new(subject: Subject, view: View) -> bool:
    first, *later = subject.recording.epochs
    return bool(later) and later[0].fresh and among(view(later[0]), view(first)).mean() < 0.05


def _by_id_leaf(a: Subject, b: Subject) -> View | None:
    """Where `a` is augmented, its id leaf, if that does not just number each split from 0."""
    paths = a.identity.paths
    if (
        not paths
        or a.identity.whole
        or not a.identity.telling
        or not set(paths) <= b.recording.epochs[0].columns.keys()
    ):
        return None
    for path in paths:
        values = [each.recording.epochs[0].of([path]) for each in (a, b)]
        if (
            not is_label(path)
            and all(v.max() < max(2 * len(v), 2) for v in values)
            and all(v.min() < 2 for v in values)
        ):
            return None
    return lambda epoch: epoch.of(paths)


def _telling(subject: Subject, leaves: list[Leaf], others: int) -> np.ndarray:
    """For each sample, whether it holds too much for another to equal it by chance."""
    epochs = subject.recording.epochs
    bits = np.zeros(sum(epoch.samples for epoch in epochs))
    for leaf in leaves:
        changes = np.concatenate([epoch.columns[leaf.path].changes for epoch in epochs])
        bits += changes * bits_per_value(leaf)
    return bits >= enough_bits(epochs[0].samples * others / len(subject.recording.epochs))


def _common(subject: Subject, view: View) -> np.ndarray:
    """For each sample, whether a good part of its split is the same: a placeholder, or erased."""
    values, times = np.unique(first := view(subject.recording.epochs[0]), return_counts=True)
    return among(_all(subject, view), values[times > max(8, len(first) / 5)])


def _too_many(a: Subject, b: Subject, view: View) -> bool:
    """Whether the splits share far more than each shares within itself (Good and Turing)."""
    ours, theirs = view(a.recording.epochs[0]), view(b.recording.epochs[0])
    times = np.unique(ours, return_counts=True)[1]
    twins = float(times[times > 1].sum())
    usual = min(1.0, (twins + 2 * twins**0.5) / len(ours))
    hits = int(among(theirs, ours).sum())
    if (
        not twins
        and distinct(theirs) == len(theirs)
        and len(b.recording.per_sample) == 1
        and b.recording.per_sample[0].scalar
    ):
        return True  # they are ids
    usual = max(usual, 1 / len(ours))
    large = hits >= min(2 * usual, (1 + usual) / 2) * len(theirs)
    return large and chance.of_count(hits, len(theirs), usual) > chance.CONVINCING


def _place(subject: Subject, view: View, one: int) -> Place:
    return next(
        Place(number, step_of(epoch.sizes, int((view(epoch) == one).argmax())))
        for number, epoch in enumerate(subject.recording.epochs, 1)
        if (view(epoch) == one).any()
    )
