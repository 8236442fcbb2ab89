"""Finds and removes padding that is not simply zeros at the end of a row."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from pipeline_checks.adapters.fingerprint import Rows, fingerprints


class Padding(NamedTuple):
    left: bool
    bits: int
    """The value's bit pattern, so that NaN equals NaN."""


def _bits(array: np.ndarray, left: bool) -> np.ndarray:
    bits = array.view(f"i{array.itemsize}")
    return bits[:, ::-1] if left else bits


def evidence(groups: list[Rows], left: bool) -> Counter[int]:
    """For each value, the number of samples that end (or begin) with a run of it."""
    found: Counter[int] = Counter()
    for array in groups:
        if not isinstance(array, np.ndarray) or array.ndim < 2 or array.itemsize > 8:
            continue
        if not array.size or (left and array.ndim > 2):
            continue
        bits = _bits(array, left)
        corner = bits[(slice(None), *[slice(-1, None)] * (bits.ndim - 1))]
        inner = tuple(range(1, bits.ndim))
        padded = np.zeros(len(bits), bool)
        for axis in inner:
            if bits.shape[axis] > 2:
                padded |= (bits[(*[slice(None)] * axis, slice(-2, None))] == corner).all(inner)
        if padded.any():
            padded[padded] = (bits[padded] != corner[padded]).any(inner)  # blank is not padded
            found.update(corner.ravel()[padded].tolist())
    return found


def pads_on_the_left(groups: list[Rows]) -> bool:
    """Whether these are tokens with runs at the start and none to speak of at the end."""
    if not all(isinstance(g, np.ndarray) and g.dtype.kind in "iu" and g.size for g in groups):
        return False
    left = max(evidence(groups, True).values(), default=0)
    right = max(evidence(groups, False).values(), default=0)
    return left >= 2 and right <= left / 5 and any(np.ptp(group) > 1 for group in groups)


def guess(groups: list[Rows], left: bool, varies: bool) -> Padding | None:
    if not (found := evidence(groups, left)):
        return None
    bits, votes = found.most_common(1)[0]
    if not varies and votes < max(2, sum(map(len, groups)) / 20):
        return None
    # Segment ids end in ones where there is no padding, and may outvote it.
    return Padding(left, 0 if found[0] >= votes / 10 else bits)


def unpadded(rows: Rows, padding: Padding) -> np.ndarray:
    """The fingerprints that `rows` would have without their padding."""
    if not isinstance(rows, np.ndarray):
        each = [unpadded(r[None] if isinstance(r, np.ndarray) else [], padding) for r in rows]
        known = all(map(len, each)) and each
        return np.concatenate(each) if known else fingerprints(rows)
    if rows.ndim < 2 or not rows.size:
        return fingerprints(rows)
    real, inner = _bits(rows, padding.left) != padding.bits, range(1, rows.ndim)
    ends = []
    for axis in inner:
        used = real.any(tuple(other for other in inner if other != axis))
        ends.append(np.where(used.any(1), used.shape[1] - used[:, ::-1].argmax(1), 0))
    result = np.empty(len(rows), np.uint64)
    shapes, group = np.unique(np.stack(ends, 1), axis=0, return_inverse=True)
    for number, shape in enumerate(shapes.tolist()):
        chosen = np.flatnonzero(group.ravel() == number)
        crop = [slice(end) for end in shape]
        if padding.left:
            crop[0] = slice(rows.shape[1] - shape[0], None)
        result[chosen] = fingerprints(rows[(slice(None), *crop)][chosen])
    return result
