"""`profile`: the cost of each stage of a pipeline."""

from __future__ import annotations

import sys
from typing import Any

from pipeline_checks.adapters import call_factory, is_factory
from pipeline_checks.core import arguments, events
from pipeline_checks.core.findings import public
from pipeline_checks.timing.rounds import measuring
from pipeline_checks.timing.runner import Runner
from pipeline_checks.timing.stages.result import Profile


@public
def profile(
    pipeline: Any,
    *,
    steps: int | None = None,
    device: str = "cpu",
    max_seconds: float = 5,
    timeout: float = 60,
) -> Profile:
    """What each stage of a `tf.data.Dataset` or a `DataLoader` costs, and what to try.

    Args:
        pipeline: The dataset or loader, or a function that returns it.
        steps: Cut each pass at this many batches.
        max_seconds: Each stage is timed three times, and up to nine within this time.

    Returns:
        A `Profile`, which prints as a table with advice.

    >>> import tensorflow as tf
    >>> profile = pc.profile(tf.data.Dataset.range(200).map(lambda x: x + 1).batch(10))
    >>> len(profile.stages)
    3
    """
    arguments.positive("max_seconds", max_seconds)
    if is_factory(pipeline):
        pipeline = call_factory(pipeline, 0)
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if tf and isinstance(pipeline, tf.data.Dataset):
        from pipeline_checks.timing.stages.tensorflow import profile as by_stage
    elif torch and isinstance(pipeline, torch.utils.data.DataLoader):
        from pipeline_checks.timing.stages.torch import profile as by_stage
    else:
        raise TypeError(
            f"A {type(pipeline).__name__} has no stages to time; pass a tf.data.Dataset or a "
            "DataLoader. For Python code, use cProfile."
        )
    runner = Runner(pipeline, steps=steps, device=device, batched=False, timeout=timeout)
    with measuring(runner):
        runner.prepare()
        result = by_stage(pipeline, runner, max_seconds)
    events.publish(result)
    return result
