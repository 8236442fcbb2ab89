"""From paired rounds to a speed-up, its interval and a verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Verdict = Literal["faster", "slower", "same", "inconclusive"]

RISK = 0.001
"""The chance that any interval of a comparison, at any look, misses the true speed-up."""


@dataclass(frozen=True)
class Estimate:
    """A ratio of speeds, above 1 for faster, and the interval that holds the true one."""

    value: float
    low: float = 0.0
    high: float = math.inf

    def verdict(self, tolerance: float) -> Verdict:
        """A difference must be significant, and beyond the tolerance by a margin.

        The whole interval must exclude 1. The margin is half of its reach, which leaves a chance of
        a few percent that a difference of exactly the tolerance counts as beyond it.
        """
        if self.high < 1 and math.sqrt(self.value * self.high) < 1 / (1 + tolerance):
            return "slower"
        if self.low > 1 and math.sqrt(self.value * self.low) > 1 + tolerance:
            return "faster"
        if self.not_slower(tolerance) and self.high <= 1 + tolerance:
            return "same"
        return "inconclusive"

    def not_slower(self, tolerance: float) -> bool:
        return self.low >= 1 / (1 + tolerance)

    def over(self, other: Estimate) -> Estimate:
        """This ratio divided by another, with an interval that holds if both of theirs do."""
        high = self.high / other.low if other.low else math.inf
        return Estimate(self.value / other.value, self.low / other.high, high)

    def span(self) -> str:
        return f"{self.low:.2f} to {self.high:.2f}" if math.isfinite(self.high) else "unknown"


def estimate(ratios: Sequence[float], risk: float) -> Estimate:
    """The median of the paired ratios, with an interval that misses with chance `risk`.

    The interval lies between two order statistics (the sign test, inverted), so it assumes
    nothing about the noise and a burst of load cannot drag it. Too few rounds cannot reach a
    small risk that way, and get Student's interval on the logarithms.
    """
    from scipy import special

    logs = np.sort(np.log(ratios))
    size, middle = len(logs), float(np.median(logs))
    rank = int(np.sum(special.bdtr(np.arange(size), size, 0.5) <= risk / 2))
    if rank:
        low, high = logs[rank - 1], logs[-rank]
    elif size > 2:
        reach = special.stdtrit(size - 1, 1 - risk / 2) * logs.std(ddof=1) / math.sqrt(size)
        low, high = min(middle, logs.mean() - reach), max(middle, logs.mean() + reach)
    else:
        return Estimate(math.exp(middle))
    return Estimate(math.exp(middle), math.exp(low), math.exp(high))


def risk_at(look: int | None, comparisons: int) -> float:
    """One interval's part of `RISK`: half for the last look (None), half over the early ones."""
    share = 1 / 2 if look is None else 1 / (2 * look * (look + 1))
    return RISK * share / comparisons
