"""Chooses how much of a long pass a round reads.

Load comes in bursts, so many short rounds tell more than a few long ones. A short round makes a new
iterator, as an epoch does. Keeping two iterators open and reading them in turns would be unsound,
because the idle one fills its prefetch buffer.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from typing import Protocol

from pipeline_checks.timing.load import Round

_SHORT_PASS_SECONDS = 0.08  # such passes are timed whole
_ROUND_SECONDS = 0.025  # a few of the scheduler's time slices
_TRIALS, _GROWTH = 3, 3
_AGREES = 0.06  # a pass that ends slower than it starts, by more than this share, is timed whole


class Entrant(Protocol):
    @property
    def samples(self) -> int: ...

    @property
    def whole(self) -> Round:
        """One pass, as it was clocked after the warm-up."""

    def round(self, samples: int | None = None) -> Round:
        """Time a pass, or its start-up and so many samples after that."""

    def rest(self) -> None:
        """Release what the passes have left running."""


def _stands_for_the_pass(entrant: Entrant, samples: int) -> bool:
    """Load only ever adds time, so each figure gives a range for the time on an idle machine."""
    rounds, whole = [entrant.round(samples) for _ in range(_TRIALS)], entrant.whole
    low = min(math.log(each.seconds) - each.delay for each in rounds)
    high = max(math.log(each.seconds) for each in rounds)
    actual = math.log(whole.seconds)
    return actual - whole.delay - _AGREES <= high and low <= actual + _AGREES


def samples_per_round(entrants: Collection[Entrant], seconds: float) -> int | None:
    """One number for all, so that equal variants are treated alike. None is for whole passes."""
    slowest = max(entrants, key=lambda each: each.whole.seconds)
    total, end = slowest.whole.seconds, time.perf_counter() + seconds
    if total <= _SHORT_PASS_SECONDS:
        return None
    share = _ROUND_SECONDS / total
    while share < 0.5:
        samples = math.ceil(share * slowest.samples)
        if all(_stands_for_the_pass(each, samples) for each in entrants):
            return samples
        if time.perf_counter() > end:
            # A pass that could not even be clocked to its end can only be timed in part.
            return samples if total > 4 * seconds else None
        share *= _GROWTH
    return None
