"""Assertions that run the user's functions on the batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from pipeline_checks import arguments
from pipeline_checks.assertions.examining import Reading, conclude, plan_for, read_whole
from pipeline_checks.checks import agreement, learning
from pipeline_checks.findings import Finding, public
from pipeline_checks.recording import Recording
from pipeline_checks.recording.data import Place
from pipeline_checks.recording.fingerprint import as_array


def _visit(
    pipeline: Any, reading: Reading, epochs: int, visit: Callable[[Any, Place], None]
) -> None:
    if isinstance(pipeline, Recording):
        raise TypeError("A recording holds no batches; pass the pipeline itself.")
    read_whole(pipeline, plan_for(pipeline, reading, epochs, detail="count", visit=visit))


@public
def assert_same_outputs(
    f: Callable[[Any], Any],
    g: Callable[[Any], Any],
    *,
    over: Any,
    rtol: float = 1e-5,
    atol: float = 1e-6,
    **reading: Unpack[Reading],
) -> None:
    """`f(batch)` and `g(batch)` agree on every batch of `over`, as `numpy.isclose` judges."""
    for name, function in (("f", f), ("g", g)):
        arguments.function(name, function, "takes a batch")

    def visit(batch: Any, at: Place) -> None:
        if how := agreement.disagreement(f, g, batch, rtol, atol):
            fix = (
                "share one implementation, and check that saved weights and statistics are loaded."
            )
            conclude([Finding("skew", f"at {at}, {how}.", fix, epoch=at.epoch, step=at.step)])

    _visit(over, reading, 1, visit)


@public
def assert_loss_decreases(
    step: Callable[[Any], Any],
    pipeline: Any,
    *,
    min_drop: float = 0.05,
    **reading: Unpack[Reading],
) -> None:
    """The loss that `step(batch)` returns falls by more than its noise and than `min_drop`."""
    arguments.function("step", step, "trains on a batch and returns the loss")
    arguments.positive("min_drop", min_drop)
    losses: dict[int, list[float]] = {}

    def visit(batch: Any, at: Place) -> None:
        returned = step(batch)
        loss = as_array(returned.get("loss") if isinstance(returned, dict) else returned)
        if not isinstance(loss, int | float | np.number | np.ndarray) or np.size(loss) != 1:
            raise TypeError(
                f"step returned {returned!r:.60}; pass one that returns the loss, a number."
            )
        losses.setdefault(at.epoch, []).append(float(np.ravel(loss)[0]))

    _visit(pipeline, reading, 3, visit)
    conclude(learning.falling_loss(list(losses.values()), min_drop))
