"""Checks that run the user's functions: whether two agree on a batch, and whether a loss falls."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline_checks.checks.observed import Results
from pipeline_checks.core.display import count, listing
from pipeline_checks.core.findings import Finding, Unchecked
from pipeline_checks.loaders.fingerprint import as_array, fingerprints
from pipeline_checks.recording.epochs import Place
from pipeline_checks.recording.layout import name_of, output_leaves

_FEWEST_STEPS = 6
_STANDARD_ERRORS = 5


def falling_loss(epochs: list[list[float]], min_drop: float) -> Results:
    for number, each in enumerate(epochs, 1):
        if len(bad := np.flatnonzero(~np.isfinite(each))):
            place = Place(number, int(bad[0]) + 1)
            fix = "lower the learning rate, and check that the batches are finite."
            message = f"the loss is {each[bad[0]]} at {place}."
            yield Finding("non-finite", message, fix, epoch=number, step=place.step)
            return
    losses = np.concatenate(epochs)
    if len(losses) < _FEWEST_STEPS:
        yield Unchecked(
            "not-learning", f"{count(len(losses), 'step')} show no trend.", "more epochs="
        )
        return
    third = len(losses) // 3
    # A model that is rebuilt each epoch learns within it, and starts the next where it began.
    restart = np.array(epochs[-1]) if len(epochs) > 1 and len(epochs[-1]) >= 3 else losses[-third:]
    noise = 0.9 * max(map(_jitter, (losses[:third], losses[-third:])))
    # A loss that falls at once shows only against the very first steps.
    for span in dict.fromkeys([third, max(2, third // 3), max(2, third // 10)]):
        early = losses[:span]
        if _fell(early, losses[-third:], noise, min_drop, 1) and _fell(
            early, restart[:span], noise, min_drop, 0.5
        ):
            return
    yield Finding(
        "not-learning",
        f"over {count(len(losses), 'step')} the loss goes from {losses[:third].mean():.4g} to "
        f"{losses[-third:].mean():.4g}, with a noise of {noise:.2g} from step to step.",
        "check that one model lives through all the steps, that its weights start at random and "
        "are updated, and that the labels belong to the inputs; if it is slow, raise epochs=.",
    )


def _jitter(losses: np.ndarray) -> float:
    """The differences between steps show the noise without the trend."""
    steps = np.diff(losses)
    return float(np.abs(steps - np.median(steps)).mean())


def _fell(early: np.ndarray, later: np.ndarray, noise: float, drop: float, share: float) -> bool:
    """Whether the loss fell by `share` of what it must, against both its noise and its level."""
    error = noise * (1 / len(early) + 1 / len(later)) ** 0.5
    needed = max(_STANDARD_ERRORS * error, drop * abs(early.mean()))
    return bool(early.mean() - later.mean() > share * needed)


def disagreement(
    f: Callable[[Any], Any], g: Callable[[Any], Any], batch: Any, rtol: float, atol: float
) -> str | None:
    """How the outputs of two functions differ, if they do."""
    # Copied, since the second call may write into what the first returned.
    a = {path: copy.deepcopy(as_array(leaf)) for path, leaf in output_leaves(f(batch)).items()}
    b = output_leaves(g(batch))
    if all(value is None for value in (*a.values(), *b.values())):
        raise TypeError("f and g returned nothing; pass functions that return their outputs.")
    if a.keys() != b.keys():
        ours, theirs = (listing(name_of(path, "output") for path in each) for each in (a, b))
        return f"f returns {ours}, but g returns {theirs}"
    for path in a:
        name, x, y = name_of(path, "output"), a[path], as_array(b[path])
        x, y = (np.asarray(v) if isinstance(v, int | float | np.number) else v for v in (x, y))
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
            if fingerprints([x]) != fingerprints([y]):
                return f"{name} differs"
        elif x.shape != y.shape:
            return f"{name} has shape {x.shape} from f and {y.shape} from g"
        elif (wrong := ~np.isclose(x, y, rtol, atol)).any():
            gaps = np.where(wrong, np.nan_to_num(np.abs(x * 1.0 - y), nan=np.inf), -1)
            worst = tuple(int(i) for i in np.unravel_index(gaps.argmax(), x.shape))
            return (
                f"{int(wrong.sum()):,} of the {x.size:,} values of {name} differ, most at {worst}: "
                f"{x[worst]:.6g} from f and {y[worst]:.6g} from g"
            )
    return None
