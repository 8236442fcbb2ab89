"""How unlikely it is that two different samples have the same content.

Equal photographs are one photograph twice; equal survey answers are two people. The estimates here
are rough and err on the low side.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from pipeline_checks.recording.data import Leaf

_BITS_PER_CHARACTER = 1.2
_BITS_PER_MEASUREMENT = 16.0
_FEWEST_IDS = 8


def bits_per_value(leaf: Leaf) -> float:
    """What one value adds that differs from its neighbour."""
    if leaf.examples is None or not leaf.numeric:
        return _BITS_PER_CHARACTER
    rows = np.unique(np.nan_to_num(leaf.examples), axis=0)
    bits, weights = [], []
    for column in rows.T:
        counts = np.sort(np.unique(column, return_counts=True)[1])
        rest = counts[:-1]  # the commonest value is background or padding
        if len(rest):
            fractional = (column != np.round(column, 2)).mean() > 0.5
            measured = (
                fractional
                and len(rest) > 0.9 * rest.sum()
                and (rows.shape[1] > 3 or len(rest) > 50)
            )
            share = rest / rest.sum()
            bits.append(_BITS_PER_MEASUREMENT if measured else 1 - math.log2(share @ share))
            weights.append(rest.sum())
    mean = float(np.average(bits, weights=weights)) if bits else 0.0
    # Words follow from each other, which one column at a time does not show.
    return mean if leaf.real or leaf.dtype == "uint8" else mean * 0.6


def typical_bits(leaf: Leaf) -> float:
    if leaf.examples is None:
        return 0.0
    rows = leaf.examples
    changes = rows[:, 0] if not leaf.numeric else 1 + (rows[:, 1:] != rows[:, :-1]).sum(1)
    return float(np.median(changes)) * bits_per_value(leaf)


def enough_bits(pairs: float) -> float:
    """With this many, it is a thousand to one that none of so many pairs agree by chance."""
    return math.log2(max(pairs, 1)) + 10


def rows_are_telling(leaves: Iterable[Leaf], samples: int = 1000) -> bool:
    """Whether a typical sample's content says which sample it is."""
    known = [leaf for leaf in leaves if leaf.examples is not None and leaf.axis is not None]
    if len(known) == 1 and known[0].scalar:
        return True  # a lone number or string can only be an id
    if sum(map(typical_bits, known)) >= enough_bits(samples**2 / 2):
        return True
    numbers = [
        np.nan_to_num(e) for leaf in known if leaf.numeric and (e := leaf.examples) is not None
    ]
    if not numbers:
        return False
    rows = np.unique(np.hstack([part[: min(map(len, numbers))] for part in numbers]), axis=0)
    return len(rows) >= _FEWEST_IDS and any(
        len(np.unique(column)) == len(rows) for column in rows.T
    )
