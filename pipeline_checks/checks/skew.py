"""Whether two pipelines prepare their samples alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.subject import Results, Subject
from pipeline_checks.checks.tally import among, signature
from pipeline_checks.display import listing
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.data import Leaf
from pipeline_checks.recording.layout import is_label

_MOST_SAMPLES = 4096
_FEWEST_SAMPLES = 4


def skew(a: Subject, b: Subject, names: tuple[str, str]) -> Results:
    ours, theirs = ({leaf.path: leaf for leaf in s.recording.per_sample} for s in (a, b))
    problems = []
    if a.strict:
        problems += [
            f"{leaf.name} is only in {names[0]}" for p, leaf in ours.items() if p not in theirs
        ]
        problems += [
            f"{leaf.name} is only in {names[1]}" for p, leaf in theirs.items() if p not in ours
        ]
    for path in (shared := [path for path in ours if path in theirs]):
        for what, here, there in _differences(a, b, ours[path], theirs[path]):
            problems.append(
                f"{ours[path].name}{what} {here} in {names[0]} but {there} in {names[1]}"
            )
            break
    if problems:
        fix = "send both through one preprocessing function, with the training data's statistics."
        yield Finding("skew", f"{listing(problems)}.", fix)
    elif not shared:
        yield Unchecked("skew", "the two have no leaf in common.", "pipelines of one structure")
    elif min(s.recording.epochs[0].samples for s in (a, b)) < _FEWEST_SAMPLES and not a.strict:
        yield Unchecked("skew", "there are too few samples to compare their scale.", "more data")


def drift(subject: Subject) -> Results:
    """A transform that writes into the stored data is applied once more with each epoch."""
    first, last = subject.recording.epochs[0], subject.recording.epochs[-1]
    if first is last or not last.fresh or signature(first.content) == signature(last.content):
        return
    later = dataclasses.replace(
        subject, recording=dataclasses.replace(subject.recording, epochs=[last])
    )
    for leaf in subject.recording.per_sample:
        for what, here, there in (
            _scales(subject, later, leaf, leaf) if leaf.real and not leaf.scalar else ()
        ):
            number = len(subject.recording.epochs)
            message = f"{leaf.name}{what} {here} in epoch 1 but {there} in epoch {number}."
            yield Finding(
                "skew", message, "copy each sample before changing it in place.", epoch=number
            )
            return


def _augmented(subject: Subject, leaf: Leaf) -> bool:
    first, *later = (epoch.of([leaf.path]) for epoch in subject.recording.epochs[:2])
    new = bool(later) and len(later[0]) > 0 and among(later[0][:2000], first).mean() < 0.7
    return new or (subject.augmented and not is_label(leaf.path))


def _differences(
    a: Subject, b: Subject, ours: Leaf, theirs: Leaf
) -> Iterator[tuple[str, str, str]]:
    label = is_label(ours.path)
    if label and not a.strict and ours.real and (_augmented(a, ours) or not ours.scalar):
        return  # mixup and label smoothing make training's labels soft
    if _shapes_differ(ours, theirs, a.strict):
        yield " has samples of shape", str(ours.shape), str(theirs.shape)
    kinds = [dtype.rstrip("0123456789") for dtype in (ours.dtype, theirs.dtype)]
    if ours.dtype != theirs.dtype and (a.strict or (kinds[0] != kinds[1] and not label)):
        yield " is", ours.dtype, theirs.dtype
    if (ours.real and theirs.real) or (
        ours.dtype == theirs.dtype == "uint8" and not ours.scalar and not label
    ):
        yield from _scales(a, b, ours, theirs)


def _shapes_differ(ours: Leaf, theirs: Leaf, strict: bool) -> bool:
    if len(ours.shape) != len(theirs.shape):
        return True
    differing = [(m, n) for m, n in zip(ours.shape, theirs.shape) if m and n and m != n]
    if strict or not differing:
        return bool(differing)
    # Crops and sequences may be of another length in evaluation; features and channels may not.
    if len(ours.shape) == 1:
        return ours.real and min(differing[0]) < 256
    return any(min(pair) <= 4 for pair in differing) or sorted(map(str, ours.shape)) == sorted(
        map(str, theirs.shape)
    )


def _values(subject: Subject, leaf: Leaf) -> np.ndarray:
    probes = subject.recording.epochs[0].columns[leaf.path].probes
    values = probes[:: max(1, len(probes) // _MOST_SAMPLES)].astype(np.float64)
    padding = (values == 0) & (None in leaf.shape)
    return np.where(np.isfinite(values) & ~padding, values, np.nan)


def _drifts(values: np.ndarray) -> bool:
    """Windows of a time series follow each other, and a later stretch may lie elsewhere."""
    means = np.nan_to_num(values).mean(1)
    return len(means) > 8 and means.std() > 0 and np.diff(means).var() < 0.3 * means.var()


def _centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    low, centre, high = np.quantile(values, [0.05, 0.5, 0.95])
    return float(centre), float(high - low) / 3.29 or float(values.std())


def _scales(a: Subject, b: Subject, ours: Leaf, theirs: Leaf) -> Iterator[tuple[str, str, str]]:
    here, there = _values(a, ours), _values(b, theirs)
    augmented = _augmented(a, ours) or _augmented(b, theirs)
    table = (
        len(ours.shape) == 1 and ours.shape == theirs.shape == (here.shape[1],) and not ours.scalar
    )
    parts = [(f"[:, {i}]", slice(i, i + 1)) for i in range(here.shape[1] * table)]
    for name, columns in [*parts, ("", slice(None))]:
        x, y = (v[:, columns][~np.isnan(v[:, columns]).all(1)] for v in (here, there))
        if min(len(x), len(y)) < _FEWEST_SAMPLES:
            continue
        (m, s), (n, t) = (_centre_and_spread(v[~np.isnan(v)]) for v in (x, y))
        shift = abs(m - n) / max(s, t, 1e-30)
        ratio = max(s, t) / min(s, t) if min(s, t) else 1.0
        if _drifts(x) or _drifts(y):
            large = ratio > 30 or shift > 10
        elif name or ours.scalar:
            large = ratio > 5 or shift > 2.5
        elif augmented:
            # Blur and interpolation narrow the values more than noise widens them.
            large = ratio > (3 if s > t else 5) or shift > 1.5 or (ratio > 1.7 and shift > 0.7)
        else:
            large = ratio > 1.8 or shift > 1
        if large and _beyond_chance(x, y):
            yield f"{name} is about", f"{m:.3g} ± {s:.3g}", f"{n:.3g} ± {t:.3g}"


def _beyond_chance(x: np.ndarray, y: np.ndarray) -> bool:
    """A rank test of the samples' level and spread; a sample counts once, however large."""
    from scipy.stats import mannwhitneyu

    centre = np.nanmedian(np.concatenate([x.ravel(), y.ravel()]))
    method = "exact" if max(len(x), len(y)) <= 64 else "asymptotic"
    views = (lambda v: np.nanmean(v, 1), lambda v: np.nanmean(np.abs(v - centre), 1))
    least = min(mannwhitneyu(view(x), view(y), method=method).pvalue for view in views)
    # Few samples are never that unlikely, but chance does not put their values 20 times apart.
    sizes = [np.sqrt(np.nanmean(v**2)) for v in (x, y)]
    worlds_apart = min(x.size, y.size) >= 64 and max(sizes) > 20 * min(sizes) > 0 and least < 0.03
    return bool(least < np.exp(-chance.CONVINCING) or worlds_apart)
