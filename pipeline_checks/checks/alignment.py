"""Whether each sample keeps its own label."""

from __future__ import annotations

import itertools

import numpy as np

from pipeline_checks.checks.subject import KEY, Results, Subject, suspect_for
from pipeline_checks.checks.tally import among, distinct, matched, signature, tally
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.data import Leaf, Place, step_of
from pipeline_checks.recording.fingerprint import combine
from pipeline_checks.recording.information import rows_are_telling
from pipeline_checks.recording.layout import Path, is_label

_PAIR_THEM = (
    "keep each sample and its label together: one file list, one shuffle, one set of indices."
)


def alignment(subject: Subject) -> Results:
    if subject.stated_source and (judged := _against_source(subject)) is not None:
        yield from judged
    elif subject.strict:
        reason = "fewer than two of the leaves delivered were found unchanged in source=."
        yield Unchecked("misaligned", reason, f"the arrays as they are delivered, or {KEY}")
    elif found := list(itertools.chain(_labels_wander(subject), subject.proven("misaligned"))):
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
                    f"{len(wrong):,} of the {count(epoch.samples, 'sample')} of epoch {number} "
                    f"have a {leaf.name} that is not their own, from step {place.step:,} on: "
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
                message = (
                    f"in epoch {number} all fields are complete, but {swapped:,} are mispaired."
                )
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
                    f"{changed:,} of {count(len(old), 'sample')} have another {leaf.name} in "
                    "epoch 2 than in epoch 1, though both hold the same inputs and the same labels."
                )
                yield subject.finding("misaligned", message, _PAIR_THEM, epoch=2)
                return
