"""Finds random draws that repeat by position, from how each sample changes between epochs."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.passes import Pass

_LEAST_SHARE = 0.15  # of all the change; added noise that repeats in full gives about a half


class RepeatedDraws:
    """Collects how samples change between passes, and tells whether the draws repeat.

    A sample's change is the draw at its old position less the draw at its new one. If each position
    always gets the same draw, the changes of the two samples that held it are correlated.
    """

    def __init__(self) -> None:
        self.moved = False
        self._constant: list[bool] = []
        self._terms: dict[int, list[np.ndarray]] = {}
        self._total_change = 0.0

    def add(self, a: Pass, b: Pass, old: np.ndarray, new: np.ndarray, change: np.ndarray) -> None:
        if not change.any():
            return
        self.moved = True
        spread = np.abs(change - change.mean(0)).max()
        self._constant.append(len(change) >= 16 and bool(spread < 1e-3 * np.abs(change).max()))
        at_old, at_new = np.zeros((2, max(len(a), len(b)), change.shape[1]))
        for target, each, positions, sign in ((at_old, a, old, 1), (at_new, b, new, -1)):
            # One draw for a whole batch is allowed, and would make its samples count as one.
            batch = each.batches[positions]
            sizes = np.bincount(batch)
            sums = np.stack([np.bincount(batch, column) for column in change.T], 1)
            means = sums / np.maximum(sizes, 1)[:, None]
            target[positions] = sign * (
                change - (means[batch] if sizes.max() > 3 else change.mean(0))
            )
        self._total_change += float((at_old**2).sum())
        moved = np.ones(len(at_old), bool)
        moved[old[old == new]] = False
        self._terms.setdefault(0, []).append((at_old * at_new).sum(1)[moved])
        size = int(a.run[0].sizes[0])
        if size > 3 and len(at_old) >= 2 * size:  # workers take turns, batch by batch
            self._terms.setdefault(size, []).append((at_old[:-size] * at_old[size:]).sum(1))

    def verdict(self, name: str) -> str | None:
        if self._constant and all(self._constant):
            return f"all the samples of an epoch get the same draw in {name}."
        for lag, parts in self._terms.items():
            terms = np.concatenate(parts)
            if (
                terms.sum() > _LEAST_SHARE * self._total_change
                and chance.of_sum(terms) > chance.CONVINCING
            ):
                if lag:
                    return (
                        f"neighbouring batches get the same draws in {name}: workers share a seed."
                    )
                return f"the draw that {name} gets at each position is the same in every epoch."
        return None
