"""Assertions about what a batch holds, and where."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Unpack

from pipeline_checks.api.reading import Reading, ReadingOptions, require, source_of
from pipeline_checks.checks import alignment, content, placement, sampled, spec as specs
from pipeline_checks.checks.observed import Hints
from pipeline_checks.core import arguments
from pipeline_checks.core.findings import public


@public
def assert_on_device(
    pipeline: Any,
    device: Any,
    **options: Unpack[ReadingOptions],
) -> None:
    """Assert that every array of every batch is on a device. Reads 1 epoch by default.

    Args:
        device: A name such as "cpu", "gpu", "gpu:1", "/CPU:1" or "cuda:0", or a list with one for
            each replica.

    Raises:
        PipelineAssertionError: With `wrong-device`, and where each leaf is.

    >>> pc.assert_on_device([np.arange(4)], "cpu")
    >>> pc.assert_on_device([np.arange(4)], "gpu")
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: wrong-device: not everything is on gpu...
    """
    reading = Reading.of(options)
    wanted, replicas = placement.parse_devices(device), isinstance(device, list | tuple)
    plan = reading.plan(pipeline, 1, detail="count")
    check = sampled.of_values(lambda observed: placement.placement(observed, wanted, replicas))
    require(pipeline, plan, check)


@public
def assert_batch_spec(
    pipeline: Any,
    spec: Any,
    *,
    allow_nan: bool | Collection[object] = False,
    **options: Unpack[ReadingOptions],
) -> None:
    """Assert the structure, shapes, dtypes and ranges of the batches, and that they are finite.

    Reads 1 epoch by default.

    Args:
        spec: A nest like the batch's, of `pc.Spec`, bare shapes, `tf.TensorSpec` or None.

    Raises:
        PipelineAssertionError: With `bad-shape` or `non-finite`.

    >>> batches = [(np.full((4, 8, 8), 255.0), np.arange(4))]
    >>> pc.assert_batch_spec(batches, ((None, 8, 8), pc.Spec(dtype="int64")))
    >>> pc.assert_batch_spec(batches, (pc.Spec(range=(0, 1)), None))
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: bad-shape: batch[0] reaches 255, outside 0 to 1...
    """
    reading = Reading.of(options)
    leaves, hints = specs.flatten(spec), Hints(allow_nan=arguments.nan_leaves(allow_nan))
    require(
        pipeline,
        reading.plan(pipeline, 1, detail="ranges"),
        sampled.of_values(lambda seen: [*specs.matches(seen, leaves), *content.finite(seen)]),
        hints,
    )


@public
def assert_aligned(
    pipeline: Any,
    *,
    source: Any,
    **options: Unpack[ReadingOptions],
) -> None:
    """Assert that each sample keeps the label that it has in `source`. Reads 2 epochs by default.

    Raises:
        PipelineAssertionError: With `misaligned`, and the source rows that got another label.

    >>> x, y = np.random.default_rng(0).normal(size=(100, 8)), np.arange(100) % 5
    >>> pc.assert_aligned([(x[::-1], y[::-1])], source=(x, y))
    >>> pc.assert_aligned([(x[::-1], y)], source=(x, y))
    Traceback (most recent call last):
    pipeline_checks.PipelineAssertionError: misaligned: 80 of the 100 samples of epoch 1 have...
    """
    reading = Reading.of(options)
    if source is None:
        raise TypeError("source is None; pass the raw arrays, such as (x, y).")
    plan = reading.plan(pipeline, 2)
    require(pipeline, plan, sampled.of_values(alignment.alignment), Hints(source=source_of(source)))
