"""Finds the labels in a recording, and the ways of drawing samples that go by them or by length."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.passes import Window
from pipeline_checks.checks.repeats import same_batches
from pipeline_checks.checks.subject import Subject
from pipeline_checks.checks.tally import distinct
from pipeline_checks.recording.data import Leaf, Recording
from pipeline_checks.recording.layout import is_label

_MOST_SAMPLES = 200_000


def label_leaves(recording: Recording) -> list[Leaf]:
    """The leaves named or placed as labels, or failing that any scalar that looks like a class."""
    leaves, first = recording.per_sample, recording.epochs[0]

    def few(leaf: Leaf) -> bool:
        return 1 < distinct(first.columns[leaf.path].hashes[:_MOST_SAMPLES]) <= first.samples / 2

    named = [leaf for leaf in leaves if is_label(leaf.path)]
    if named or len(leaves) < 2:
        return [leaf for leaf in named if few(leaf) or (leaf.scalar and leaf.real)]
    return [leaf for leaf in leaves if leaf.scalar and not leaf.real and few(leaf)][-1:]


def classes_of(leaf: Leaf, window: Window) -> tuple[np.ndarray, bool]:
    """Each sample's class from 0, and whether these are quartiles of a continuous target."""
    values = window.hashes(leaf.path)[:_MOST_SAMPLES]
    kinds, classes = np.unique(values, return_inverse=True)
    probes = window.probes(leaf.path)
    if len(kinds) <= len(values) / 2 or not len(probes) or not leaf.scalar:
        return classes, False
    target = probes[: len(values), 0]
    edges = np.quantile(np.nan_to_num(target), [0.25, 0.5, 0.75])
    return np.unique(edges.searchsorted(target), return_inverse=True)[1], True


def explained_by(values: np.ndarray, groups: np.ndarray) -> float:
    """The share of the variance of `values` that lies between groups, beyond chance."""
    sizes = np.bincount(groups)
    used, total = int((sizes > 0).sum()), float(values.var())
    if not total or used >= len(values):
        return 0.0
    means = np.bincount(groups, values) / np.maximum(sizes, 1)
    return 1 - float(((values - means[groups]) ** 2).sum()) / (len(values) - used) / total


def bucketed_by_length(subject: Subject, window: Window) -> bool:
    for leaf in subject.recording.per_sample:
        tokens = len(leaf.shape) == 1 and leaf.dtype.startswith("int") and not leaf.scalar
        if (tokens or None in leaf.shape or not leaf.numeric) and not is_label(leaf.path):
            lengths = window.changes(leaf.path)
            varied = distinct(lengths) > 4
            if varied and explained_by(lengths.astype(float), window.batches) > 0.5:
                return True
    return False


def grouped_on_purpose(classes: np.ndarray, batches: np.ndarray) -> bool:
    """Metric learning draws a few classes for each batch, and equally many samples of each."""
    cells = batches.astype(np.int64) * (classes.max() + 1) + classes
    counts = np.unique(cells, return_counts=True)[1]
    if len(counts) < 8:  # so few may be equal by chance
        return False
    usual = np.bincount(counts).argmax()
    return bool(
        usual > 1 and (counts == usual).mean() > 0.9 and len(counts) >= 1.9 * (batches.max() + 1)
    )


def repeats_follow_labels(subject: Subject) -> bool:
    """Whether rare classes are drawn more often than common ones, as rebalancing does."""
    window = subject.windows[0]
    if not subject.training or subject.identity.blind or not subject.identity.telling:
        return False
    ids = window.ids[:_MOST_SAMPLES]
    if distinct(ids) == len(ids) or same_batches(window):
        return False
    _, first, times = np.unique(ids, return_index=True, return_counts=True)
    for leaf in label_leaves(subject.recording):
        classes, _ = classes_of(leaf, window)
        if len(classes) < len(ids):
            continue
        members = np.bincount(classes[first], minlength=classes.max() + 1)
        drawn = np.bincount(classes[first], times, minlength=len(members))
        if (
            grouped_on_purpose(classes, window.batches[: len(classes)])
            and times.min() < times.max()
        ):
            return True
        rare = np.isin(classes[first], np.flatnonzero(members < members.max() * 0.7))
        if rare.any():
            share, expected = times[rare].sum() / times.sum(), rare.mean()
            evens_out = (
                drawn[members > 0].min() / drawn.max() > members[members > 0].min() / members.max()
            )
            surprise = chance.of_count(times[rare].sum(), times.sum(), expected)
            if evens_out and share > 1.1 * expected and surprise > chance.CONVINCING / 4:
                return True
    return False
