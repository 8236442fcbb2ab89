"""Whether the batches hold what they should: shapes, finite values, and each sample's own label."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection

import numpy as np

from pipeline_checks.checks.subject import KEY, Results, Subject, suspect_for
from pipeline_checks.checks.tally import among, distinct, matched, signature, tally
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.data import Leaf, Place, step_of
from pipeline_checks.recording.fingerprint import combine
from pipeline_checks.recording.information import rows_are_telling
from pipeline_checks.recording.layout import Path, is_label, name_of

_PAIR_THEM = (
    "keep each sample and its label together: one file list, one shuffle, one set of indices."
)


def _at(place: Place, code: str, message: str, fix: str, cause: str = "") -> Finding:
    return Finding(code, message, fix, cause, epoch=place.epoch, step=place.step)


def shapes(subject: Subject) -> Results:
    yield from subject.recording.oddities
    yield from subject.proven("bad-shape")
    leaves = list(subject.recording.leaves.values())
    yield from _stacked_batches(subject)
    yield from _zipped_lists(subject, leaves)
    for leaf in leaves:
        ranks = {
            len(shape): (shape, place)
            for shape, place in leaf.shapes.items()
            if len(shape) > 1 or not leaf.numeric or leaf.scalar
        }
        if leaf.axis is not None and len(ranks) > 1 and None not in leaf.shape:
            (before, _), (shape, place), *_ = ranks.values()
            message = f"{leaf.name} has shape {shape} at {place}, after {before}."
            yield _at(place, "bad-shape", message, "squeeze only the axis that you mean.")
        elif leaf.axis == 1 and leaf.real and len(leaf.shape) == 1 and None not in leaf.shape:
            message = f"{leaf.name} has shape {next(iter(leaf.shapes))}, with the samples along its second axis."
            yield _at(Place(1, 1), "bad-shape", message, "put the batch axis first.")
        elif leaf.axis is None and is_label(leaf.path) and not leaf.constant:
            yield from _other_batch_size(subject, leaf, leaves)


def _stacked_batches(subject: Subject) -> Results:
    suspect, samples = (
        suspect_for(subject.structure, "bad-shape"),
        subject.recording.epochs[0].samples,
    )
    inner = {leaf.shape[:1] for leaf in subject.recording.per_sample}
    if (
        suspect
        and subject.stated
        and subject.size
        and len(inner) == 1
        and (length := [*inner.pop(), 0][0])
    ):
        if length > 1 and 0.5 < samples * length / subject.size <= 1:
            message = f"each element of a batch is itself a batch of {length:,} samples."
            yield subject.finding("bad-shape", message, "batch once.")


def _zipped_lists(subject: Subject, leaves: list[Leaf]) -> Results:
    """The default collate turns each sample's list into one tensor per position."""
    items = [leaf for leaf in leaves if leaf.path and isinstance(leaf.path[-1], int)]
    for parent, number in Counter(leaf.path[:-1] for leaf in items).items():
        parts = [leaf for leaf in items if leaf.path[:-1] == parent]
        alike = len({leaf.dtype for leaf in parts}) == 1 and all(leaf.shape == () for leaf in parts)
        zips = (
            subject.structure.collated
            and subject.recording.loop != "keras"
            and not subject.structure.rigid
        )
        if zips and alike and parts[0].numeric and number >= (5 if parent else 10):
            yield _at(
                Place(1, 1),
                "bad-shape",
                f"{name_of(parent)} is a list of {number:,} tensors of {subject.batch_size:,} "
                "values each, so its batch axis comes second.",
                "have the dataset return that field as a tensor or an array.",
                "The default collate function zips Python lists instead of stacking them.",
            )


def _other_batch_size(subject: Subject, leaf: Leaf, leaves: list[Leaf]) -> Results:
    lengths, size = [shape[0] for shape in leaf.shapes if shape], subject.batch_size
    if not lengths or not lengths[0] or len(lengths) > 2 or subject.recording.epochs[0].steps < 4:
        return
    flattened = any(lengths[0] == size * (n or 0) for other in leaves for n in other.shape)
    if not flattened:
        message = (
            f"{leaf.name} has {count(lengths[0], 'row')} in a batch of {count(size, 'sample')}."
        )
        yield _at(Place(1, 1), "bad-shape", message, "cut every field with the same indices.")


def finite(subject: Subject, allow_nan: bool | Collection[object] = False) -> Results:
    def allowed(leaf: Leaf) -> bool:
        if isinstance(allow_nan, bool):
            return allow_nan
        return any(name == leaf.name or name in leaf.path for name in allow_nan)

    bad = [
        (place, leaf, kind, number)
        for leaf in subject.recording.leaves.values()
        for kind, (number, place) in leaf.non_finite.items()
        if kind != "NaN" or not allowed(leaf)
    ]
    if not bad:
        return
    total = sum(epoch.samples for epoch in subject.recording.epochs)
    lines = (
        f"{leaf.name} holds {kind} in {number:,} of the {total:,} samples read, first at {place}"
        for place, leaf, kind, number in bad
    )
    if all(kind == "NaN" for _, _, kind, _ in bad):
        names = [
            leaf.path[-1] if isinstance([0, *leaf.path][-1], str) else leaf.name
            for _, leaf, _, _ in bad
        ]
        declare = (
            f"If NaN marks missing values, pass allow_nan={names if len(names) < 5 else True}."
        )
    else:
        declare = "If it is meant, pass ignore=['non-finite'] to the audit."
    fix = f"look for a log of zero, a division by zero or an empty field. {declare}"
    yield _at(min(place for place, *_ in bad), "non-finite", f"{listing(lines)}.", fix)


def alignment(subject: Subject) -> Results:
    checked = subject.stated_source is not None and (found := _against_source(subject)) is not None
    if checked:
        yield from found or ()
    elif subject.strict:
        reason = "fewer than two of the leaves delivered were found unchanged in source=."
        yield Unchecked("misaligned", reason, f"the arrays as they are delivered, or {KEY},")
    elif found := [*_labels_wander(subject), *subject.proven("misaligned")]:
        yield found[0]
    elif len(subject.recording.per_sample) > 1 and not (
        subject.origin and subject.origin.unchanged
    ):
        yield Unchecked("misaligned", "there is no record of which label is whose.", "source=")


def _against_source(subject: Subject) -> list[Finding] | None:
    """None if the source cannot tell."""
    recording, source = subject.recording, subject.stated_source
    assert source is not None
    first, rows = recording.epochs[0], {}
    for path in source.match(recording):
        if path in first.columns and (found := source.fingerprints(recording, [path])) is not None:
            known = among(first.of([path]), found)
            if known.mean() > 0.2 or (known.any() and recording.leaves[path].scalar):
                rows[path] = found
    keys = source.keys(subject.key) if subject.key else None
    if len(rows) + (keys is not None) < 2:
        return None
    if keys is not None:
        anchor, anchors = None, keys
    else:
        anchor = max(rows, key=lambda path: (distinct(rows[path]), not is_label(path)))
        anchors = rows[anchor]
    for number, epoch in enumerate(recording.epochs, 1):
        ids = epoch.ids if anchor is None else epoch.of([anchor])
        for path, values in rows.items():
            got, leaf = epoch.of([path]), recording.leaves[path]
            # Another sample's image is a fault; an augmented one is not.
            judged = among(ids, anchors) & (among(got, values) | (leaf.scalar and not leaf.real))
            wrong = np.flatnonzero(judged & ~among(combine([ids, got]), combine([anchors, values])))
            if path != anchor and len(wrong):
                offenders = (
                    _mislabelled(leaf, ids[at], got[at], anchors, values) for at in wrong[:10]
                )
                place = Place(number, step_of(epoch.sizes, int(wrong[0])))
                message = (
                    f"{len(wrong):,} of the {count(epoch.samples, 'sample')} of epoch {number} have a "
                    f"{leaf.name} that is not their own, from step {place.step:,} on: "
                    f"{listing(offenders, len(wrong))}."
                )
                return [
                    subject.finding(
                        "misaligned", message, _PAIR_THEM, epoch=number, step=place.step
                    )
                ]
        # Where rows are much alike, every pairing may exist, but not in the source's numbers.
        if all(signature(epoch.of([path])) == signature(values) for path, values in rows.items()):
            whole = source.fingerprints(recording, list(rows))
            if swapped := tally(epoch.of(list(rows)), whole).missing.count:
                message = f"in epoch {number} every field is complete, but {swapped:,} samples' fields are paired otherwise than in the source."
                return [subject.finding("misaligned", message, _PAIR_THEM, epoch=number)]
    return []


def _mislabelled(
    leaf: Leaf, one: int, got: np.uint64, anchors: np.ndarray, values: np.ndarray
) -> str:
    row = int((anchors == one).argmax())
    if leaf.shape == () and leaf.numeric and not leaf.real:
        return f"source row {row} has {got.astype(np.int64)} for {values[row].astype(np.int64)}"
    return f"source row {row} has that of row {(values == got).argmax()}"


def _labels_wander(subject: Subject) -> Results:
    """The same inputs and the same labels come each epoch, paired otherwise."""
    recording = subject.recording
    inputs = [leaf for leaf in recording.per_sample if not is_label(leaf.path)]
    paths: list[Path] = [leaf.path for leaf in inputs]
    zipped = suspect_for(subject.structure, "misaligned")
    if not inputs or not rows_are_telling(inputs, recording.epochs[0].samples):
        return
    for leaf in recording.per_sample:
        class_like = leaf.scalar or not leaf.real or (zipped and zipped.proof)
        if (
            leaf.path in paths
            or not class_like
            or (not leaf.scalar and leaf.shape == inputs[0].shape and leaf.dtype == inputs[0].dtype)
        ):
            continue
        for a, b in itertools.pairwise(recording.epochs[:2]):
            if signature(a.content) == signature(b.content) or signature(
                a.of([leaf.path])
            ) != signature(b.of([leaf.path])):
                continue
            old, new = matched(a.of(paths), b.of(paths))
            changed = int((a.of([leaf.path])[old] != b.of([leaf.path])[new]).sum())
            counts_steps = (np.diff(a.of([leaf.path])) == 1).all()
            if changed >= 8 and len(old) >= 0.9 * a.samples and not counts_steps:
                message = (
                    f"{changed:,} of {count(len(old), 'sample')} have another {leaf.name} in epoch 2 "
                    "than in epoch 1, though both epochs hold the same inputs and the same labels."
                )
                yield subject.finding("misaligned", message, _PAIR_THEM, epoch=2)
                return
