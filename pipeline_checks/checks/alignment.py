"""Whether each sample keeps its own label."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from pipeline_checks.checks import pairing
from pipeline_checks.checks.observed import KEY, Observed, Results, suspect_for
from pipeline_checks.checks.tally import among, distinct, matched, signature, tally
from pipeline_checks.core.display import MAX_OFFENDERS, count, listing
from pipeline_checks.core.findings import Finding, Unchecked
from pipeline_checks.loaders.fingerprint import combine
from pipeline_checks.recording.epochs import Epoch, Leaf, step_of
from pipeline_checks.recording.information import Information
from pipeline_checks.recording.layout import Path

_CODE = "misaligned"
_FOUND_IN_SOURCE = 0.2  # a flip on each axis leaves a quarter of the samples as they were
_FEWEST_CHANGED = 8


def alignment(observed: Observed) -> Results:
    if observed.hints.source and (judged := _against_source(observed)) is not None:
        yield from judged
    elif observed.asserting:
        reason = "fewer than two of the leaves delivered were found unchanged in source=."
        yield observed.unchecked(_CODE, reason, "the arrays as they are delivered", KEY)
    elif found := _without_source(observed):
        yield found
    elif observed.labels and observed.inputs and not observed.recording.traced:
        yield _open_question(observed)


def _without_source(observed: Observed) -> Finding | None:
    found = [*pairing.out_of_step(observed), *_labels_change(observed), *observed.proven(_CODE)]
    return min(found, key=lambda finding: finding.is_warning, default=None)


def _open_question(observed: Observed) -> Unchecked:
    reason = "there is no record of which label is whose."
    if observed.identity.is_known:
        return observed.unchecked(_CODE, reason, "source=")
    return Unchecked(_CODE, reason, KEY if observed.hints.source else f"source= and {KEY}")


def _source_columns(observed: Observed) -> dict[Path, np.ndarray]:
    """The source's fingerprints for each leaf that is delivered as the source has it."""
    recording, source, columns = observed.recording, observed.hints.source, {}
    assert source is not None
    first = recording.epochs[0]
    for path in source.match(recording):
        if path in first.columns and (found := source.fingerprints(recording, [path])) is not None:
            known = among(first.of([path]), found)
            if known.mean() > _FOUND_IN_SOURCE or (known.any() and recording.leaves[path].scalar):
                columns[path] = found
    return columns


def _against_source(observed: Observed) -> list[Finding] | None:
    """None if the source cannot tell."""
    source, key, columns = observed.hints.source, observed.hints.key, _source_columns(observed)
    assert source is not None
    anchor, anchors = None, source.keys(key) if key else None
    if len(columns) + (anchors is not None) < 2:
        return None
    if anchors is None:
        anchor = max(columns, key=lambda p: (distinct(columns[p]), p not in observed.label_paths))
        anchors = columns[anchor]
    for number, epoch in enumerate(observed.recording.epochs, 1):
        ids = epoch.ids if anchor is None else epoch.of([anchor])
        found = (
            _not_their_own(observed, number, path, ids, anchors, values)
            for path, values in columns.items()
            if path != anchor
        )
        if first := next(filter(None, found), None) or _mispaired(observed, number, columns):
            return [first]
    return []


def _not_their_own(
    observed: Observed,
    number: int,
    path: Path,
    ids: np.ndarray,
    anchors: np.ndarray,
    values: np.ndarray,
) -> Finding | None:
    """`ids` name one epoch's samples. `anchors` and `values` are the source's ids and leaf."""
    epoch, leaf = observed.recording.epochs[number - 1], observed.recording.leaves[path]
    got = epoch.of([path])
    # Another sample's image is a fault; an augmented one is not.
    judged = among(ids, anchors) & (among(got, values) | (leaf.scalar and not leaf.real))
    wrong = np.flatnonzero(judged & ~among(combine([ids, got]), combine([anchors, values])))
    if not len(wrong):
        return None
    shown = (_mislabelled(leaf, ids[at], got[at], anchors, values) for at in wrong[:MAX_OFFENDERS])
    step = step_of(epoch.sizes, int(wrong[0]))
    message = (
        f"{len(wrong):,} of the {count(epoch.samples, 'sample')} of epoch {number} have a "
        f"{leaf.name} that is not their own, from step {step:,} on: {listing(shown, len(wrong))}."
    )
    return observed.finding(
        _CODE, message, epoch=number, step=step, affected=len(wrong), total=epoch.samples
    )


def _mispaired(observed: Observed, number: int, columns: dict[Path, np.ndarray]) -> Finding | None:
    """Where rows are much alike, every pairing may exist, but not in the source's numbers."""
    epoch, source = observed.recording.epochs[number - 1], observed.hints.source
    assert source is not None
    if any(signature(epoch.of([path])) != signature(values) for path, values in columns.items()):
        return None
    rows = source.fingerprints(observed.recording, list(columns))
    if not (swapped := tally(epoch.of(list(columns)), rows).missing.count):
        return None
    message = f"in epoch {number} all fields are complete, but {swapped:,} are mispaired."
    return observed.finding(_CODE, message, epoch=number)


def _mislabelled(
    leaf: Leaf, one: int, got: np.uint64, anchors: np.ndarray, values: np.ndarray
) -> str:
    row = int((anchors == one).argmax())
    if leaf.shape == () and leaf.numeric and not leaf.real:
        return f"source row {row} has {got.astype(np.int64)} for {values[row].astype(np.int64)}"
    return f"source row {row} has that of row {(values == got).argmax()}"


def _may_be_a_class(observed: Observed, leaf: Leaf) -> bool:
    """A target like the input may be a second view, and a float one may be soft or noisy."""
    first, zipped = observed.inputs[0], suspect_for(observed.structure, _CODE)
    if not leaf.scalar and (leaf.shape, leaf.dtype) == (first.shape, first.dtype):
        return False
    return leaf.scalar or not leaf.real or bool(zipped and zipped.proof)


def _paired_otherwise(observed: Observed, leaf: Leaf, a: Epoch, b: Epoch) -> tuple[int, int]:
    """How many inputs have another label in `b` than in `a`, and how many are in both."""
    ours, theirs = a.of([leaf.path]), b.of([leaf.path])
    counts_steps = (np.diff(ours) == 1).all()
    if counts_steps or signature(ours) != signature(theirs):
        return 0, 0
    paths = [each.path for each in observed.inputs]
    old, new = matched(a.of(paths), b.of(paths))
    return int((ours[old] != theirs[new]).sum()), len(old)


def _labels_change(observed: Observed) -> Iterator[Finding]:
    """The same inputs and the same labels come each epoch, paired otherwise."""
    for a, b in itertools.pairwise(observed.recording.epochs[:2]):
        if not observed.inputs or signature(a.content) == signature(b.content):
            return
        for leaf in filter(lambda leaf: _may_be_a_class(observed, leaf), observed.labels):
            changed, both = _paired_otherwise(observed, leaf, a, b)
            many = changed >= _FEWEST_CHANGED and both >= 0.9 * a.samples
            if many and Information(a.kept).tells_apart(observed.inputs, a.samples):
                message = (
                    f"{changed:,} of {count(both, 'sample')} have another {leaf.name} in "
                    "epoch 2 than in epoch 1, though both hold the same inputs and the same labels."
                )
                yield observed.finding(_CODE, message, epoch=2)
                return
