"""Keeps a leaf's range, and its count of values that are not finite, up to date."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pipeline_checks.recording.columns import flattened
from pipeline_checks.recording.data import Leaf, Place
from pipeline_checks.recording.fingerprint import Rows

PlaceOf = Callable[[int], Place]
"""Where a row came."""


def summarise(leaf: Leaf, rows: Rows, place_of: PlaceOf, ranged: bool) -> None:
    """The range costs two more passes over the values, so it is only kept if `ranged`."""
    if not isinstance(rows, np.ndarray):
        for index, row in enumerate(rows):
            for part in row.values() if isinstance(row, dict) else [row]:
                if isinstance(part, np.ndarray):
                    summarise(leaf, part[None], lambda _, at=index: place_of(at), ranged)  # type: ignore[misc]
        return
    if not rows.size:
        return
    finite = flat = flattened(rows)
    # A sum is the quickest way to learn that every value is finite.
    if flat.dtype.kind == "f" and not np.isfinite(np.einsum("ij->", flat)):
        _count_non_finite(leaf, flat, place_of)
        finite = flat[np.isfinite(flat)]
    if not (ranged and finite.size):
        return
    low, high = float(finite.min()), float(finite.max())
    if leaf.low is None or low < leaf.low[0]:
        leaf.low = (low, place_of(int((flat == low).argmax()) // flat.shape[1]))
    if leaf.high is None or high > leaf.high[0]:
        leaf.high = (high, place_of(int((flat == high).argmax()) // flat.shape[1]))


def _count_non_finite(leaf: Leaf, flat: np.ndarray, place_of: PlaceOf) -> None:
    for kind, test in (("NaN", np.isnan), ("inf", np.isinf)):
        if len(bad := np.flatnonzero(test(flat).any(1))):
            seen, first = leaf.non_finite.get(kind) or (0, place_of(int(bad[0])))
            leaf.non_finite[kind] = (seen + len(bad), first)
