"""Whether two pipelines prepare their samples alike."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pipeline_checks.checks import scales
from pipeline_checks.checks.labels import repeats_follow_labels
from pipeline_checks.checks.observed import Observed, Results
from pipeline_checks.checks.scales import Difference
from pipeline_checks.checks.tally import among, signature
from pipeline_checks.core.display import listing
from pipeline_checks.core.findings import Finding, Unchecked, finding_of
from pipeline_checks.recording.epochs import Leaf

_SAMPLES_COMPARED = 2000
_UNCHANGED = 0.7  # with fewer of its samples coming again, a leaf is augmented
_MOST_FEATURES = 256  # a longer vector is more likely a waveform, whose length may differ
_MOST_CHANNELS = 4


def skew(a: Observed, b: Observed, names: tuple[str, str]) -> Results:
    ours, theirs = ({leaf.path: leaf for leaf in s.recording.per_sample} for s in (a, b))
    shared = [path for path in ours if path in theirs]
    problems = list(_only_in_one(ours, theirs, names)) if a.asserting else []
    found = [
        (ours[p], d) for p in shared if (d := next(_differences(a, b, ours[p], theirs[p]), None))
    ]
    problems += [
        f"{leaf.name}{each.what} {each.here} in {names[0]} but {each.there} in {names[1]}"
        for leaf, each in found
    ]
    # One column may well differ, such as the year when the split is by time.
    columns = sum(leaf.scalar and leaf.real for leaf in a.inputs)
    unsure = all(each.is_one_column for _, each in found) and len(found) <= max(columns / 2, 1)
    if problems:
        yield finding_of("skew", f"{listing(problems)}.", is_warning=unsure and not a.asserting)
    elif not shared:
        yield Unchecked("skew", "the two have no leaf in common.", "pipelines of one structure")
    elif not a.asserting and min(s.recording.epochs[0].samples for s in (a, b)) < scales.FEWEST:
        yield Unchecked("skew", "there are too few samples to compare their scale.", "more data")


def _only_in_one(ours: dict, theirs: dict, names: tuple[str, str]) -> Iterator[str]:
    for name, here, there in ((names[0], ours, theirs), (names[1], theirs, ours)):
        yield from (f"{leaf.name} is only in {name}" for p, leaf in here.items() if p not in there)


def drift(observed: Observed) -> Results:
    """A transform that writes into the stored data is applied once more with each epoch."""
    epochs = observed.recording.epochs
    first, last = epochs[0], epochs[-1]
    if not last.fresh or signature(first.content) == signature(last.content):
        return
    for leaf in observed.recording.per_sample:
        if not leaf.real or leaf.scalar or not is_augmented(observed, leaf):
            continue
        if each := scales.difference(leaf, first.kept, leaf, last.kept, augmented=True):
            message = (
                f"{leaf.name}{each.what} {each.here} in epoch 1 but {each.there} in "
                f"epoch {len(epochs)}."
            )
            fix = "copy each sample before changing it in place."
            yield Finding("skew", message, fix, epoch=len(epochs))
            return


def is_augmented(observed: Observed, leaf: Leaf) -> bool:
    first, *later = (epoch.of([leaf.path]) for epoch in observed.recording.epochs[:2])
    if later and len(later[0]) and among(later[0][:_SAMPLES_COMPARED], first).mean() < _UNCHANGED:
        return True
    return observed.hints.augmented and leaf.path not in observed.label_paths


def _differences(a: Observed, b: Observed, ours: Leaf, theirs: Leaf) -> Iterator[Difference]:
    is_label, augmented = ours.path in a.label_paths, is_augmented(a, ours)
    if is_label and not a.asserting and ours.real and (augmented or not ours.scalar):
        return  # mixup and label smoothing make training's labels soft
    if _shapes_differ(ours, theirs, a.asserting):
        yield Difference(" has samples of shape", str(ours.shape), str(theirs.shape))
    kinds = {dtype.rstrip("0123456789") for dtype in (ours.dtype, theirs.dtype)}
    if ours.dtype != theirs.dtype and (a.asserting or (len(kinds) > 1 and not is_label)):
        yield Difference(" is", ours.dtype, theirs.dtype)
    pixels = ours.dtype == theirs.dtype == "uint8" and not ours.scalar and not is_label
    if pixels or (ours.real and theirs.real):
        here, there = (each.recording.epochs[0].kept for each in (a, b))
        augmented = augmented or is_augmented(b, theirs)
        if found := scales.difference(ours, here, theirs, there, augmented):
            rebalanced = a.structure.resampled or repeats_follow_labels(a)
            yield from [] if rebalanced and not found.is_vast else [found]


def _shapes_differ(ours: Leaf, theirs: Leaf, exactly: bool) -> bool:
    if len(ours.shape) != len(theirs.shape):
        return True
    differing = [(m, n) for m, n in zip(ours.shape, theirs.shape) if m and n and m != n]
    if exactly or not differing:
        return bool(differing)
    # Crops and sequences may be of another length in evaluation; features and channels may not.
    if len(ours.shape) == 1:
        return ours.real and min(differing[0]) < _MOST_FEATURES
    transposed = sorted(map(str, ours.shape)) == sorted(map(str, theirs.shape))
    return transposed or bool(np.min(differing) <= _MOST_CHANNELS)
