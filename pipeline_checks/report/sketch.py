"""Reduces a recording to the few numbers that its plots need, all of built-in types."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline_checks.checks.labels import classes_of, label_leaves
from pipeline_checks.checks.passes import Window
from pipeline_checks.checks.subject import Subject
from pipeline_checks.recording.data import Leaf

_EPOCHS = 4
_POINTS = 1000
_BARS = 60
_CLASSES = 10
_LABELLED = 200_000
_AT_ONCE = 1 << 19


def sketch(subject: Subject) -> dict[str, Any] | None:
    """The order of the first epochs and the label mix of the first. None if nothing was read."""
    epochs = subject.recording.epochs
    if not epochs or not epochs[0].samples or not subject.windows:
        return None
    order, labels = _order(subject), _labels(subject)
    if order is None and labels is None:
        return None
    return {"epochs": len(subject.windows), "order": order, "labels": labels}


def _some(length: int, most: int) -> np.ndarray:
    """Ascending positions. They are random because a stride would alias with interleaving."""
    if length <= most:
        return np.arange(length)
    return np.sort(np.random.default_rng(0).choice(length, most, replace=False, shuffle=False))


def _order(subject: Subject) -> dict[str, Any] | None:
    if subject.identity.blind or not subject.identity.telling:
        return None
    first, source = subject.windows[0], subject.source_ids
    known = source is not None
    reference = first.ids if source is None else source
    panels = []
    for window in subject.windows[not known : _EPOCHS]:
        ids = subject.as_in_source(window) if known else window.ids
        delivered = _some(len(ids), _POINTS)
        origin = _positions(ids[delivered], delivered, reference)
        found = origin >= 0
        points = {"x": delivered[found].tolist(), "y": origin[found].tolist()}
        panels.append({"name": window.name, "samples": len(ids), **points})
    if not any(panel["x"] for panel in panels):
        return None
    return {"against": "source" if known else first.name, "size": len(reference), "panels": panels}


def _positions(ids: np.ndarray, delivered: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Where `reference` has each id, or -1. Of equal rows, the one in the same place wins."""
    kinds, kind_of = np.unique(ids, return_inverse=True)
    places = np.full(len(kinds), -1)
    for start in range(0, len(reference), _AT_ONCE):
        part = reference[start : start + _AT_ONCE]
        # Shuffled, so that no part of the reference is favoured among equal rows.
        order = np.random.default_rng(0).permutation(len(part))
        at = np.minimum(kinds.searchsorted(part[order]), len(kinds) - 1)
        hit = kinds[at] == part[order]
        places[at[hit]] = start + order[hit]
    same_place = np.minimum(delivered, len(reference) - 1)
    return np.where(reference[same_place] == ids, same_place, places[kind_of])


def _labels(subject: Subject) -> dict[str, Any] | None:
    window = subject.windows[0]
    leaf = next(iter(label_leaves(subject.recording)), None)
    if leaf is None:
        return None
    positions, classes, names = _classes(leaf, window)
    if len(names) > _CLASSES:
        band = np.arange(len(names)) * _CLASSES // len(names)
        members = (np.flatnonzero(band == number) for number in range(_CLASSES))
        names = [" to ".join(dict.fromkeys((names[m[0]], names[m[-1]]))) for m in members]
        classes = band[classes]
    steps = window.batches[positions]
    total = int(steps[-1]) + 1
    width = -(-total // _BARS)
    counts = np.zeros((len(names), -(-total // width)), np.int64)
    np.add.at(counts, (classes, steps // width), 1)
    return {
        "leaf": leaf.name,
        "window": window.name,
        "classes": names,
        "edges": [*range(0, total, width), total],
        "counts": counts.tolist(),
    }


def _classes(leaf: Leaf, window: Window) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Some positions in the window, the class from 0 at each, and the classes' names."""
    classes, continuous = classes_of(leaf, window)
    if continuous:
        names = [f"quartile {number + 1}" for number in range(classes.max() + 1)]
        return np.arange(len(classes)), classes, names
    positions = _some(len(window), _LABELLED)
    hashes = window.column(lambda epoch: epoch.columns[leaf.path].hashes)[positions]
    if leaf.scalar and leaf.dtype.startswith(("int", "uint", "bool")):
        # The fingerprint of a whole number is the number.
        values, classes = np.unique(hashes.view(np.int64), return_inverse=True)
        return positions, classes, [str(value) for value in values.tolist()]
    # Only fingerprints are left of other labels, so classes are numbered as they first appear.
    _, first, classes = np.unique(hashes, return_index=True, return_inverse=True)
    names = [f"#{number + 1}" for number in range(len(first))]
    return positions, np.argsort(np.argsort(first))[classes], names
