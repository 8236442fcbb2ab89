"""Whether a loss falls, and whether two functions agree."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline_checks.checks.subject import Results
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.recording.data import Place
from pipeline_checks.recording.fingerprint import as_array, fingerprints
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
    for span in dict.fromkeys([third, max(2, third // 3), max(2, third // 10)]):
        early, later = losses[:span], (losses[-third:], restart[:span])
        # Steps' differences show the noise without the trend; a steep start shows in neither.
        noise = (
            max(
                np.abs(np.diff(part) - np.median(np.diff(part))).mean()
                for part in (losses[: max(span, third)], later[0])
            )
            * 0.9
        )
        drops = [
            (early.mean() - part.mean(), noise * (1 / span + 1 / len(part)) ** 0.5)
            for part in later
        ]
        needed = (_STANDARD_ERRORS, _STANDARD_ERRORS / 2)
        if all(
            drop > times * error and drop > min_drop * abs(early.mean()) * times / needed[0]
            for (drop, error), times in zip(drops, needed)
        ):
            return
    yield Finding(
        "not-learning",
        f"over {count(len(losses), 'step')} the loss goes from {losses[:third].mean():.4g} to "
        f"{losses[-third:].mean():.4g}, with a noise of {noise:.2g} from step to step.",
        "check that one model lives through all the steps, that its weights start at random and "
        "are updated, and that the labels belong to the inputs; if it is slow, raise epochs=.",
    )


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
