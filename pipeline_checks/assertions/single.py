"""Assertions about one pipeline."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Unpack

from pipeline_checks import arguments
from pipeline_checks.assertions.examining import Reading, plan_for, require, source_of
from pipeline_checks.checks import (
    alignment,
    augmentation,
    content,
    coverage,
    length,
    mixing,
    order,
    placement,
    sameness,
)
from pipeline_checks.checks import spec as specs
from pipeline_checks.checks.subject import Results, Subject
from pipeline_checks.findings import Finding, public
from pipeline_checks.loaders import is_factory, loader_for
from pipeline_checks.recording import Plan, Recording


def _compares_epochs(plan: Plan) -> Plan:
    if plan.epochs < 2:
        raise ValueError("This check compares epochs, and has only one; pass epochs=2 or more.")
    return plan


@public
def assert_epoch_coverage(
    pipeline: Any,
    *,
    size: int | None = None,
    source: Any = None,
    allow_dropped: int = 0,
    **reading: Unpack[Reading],
) -> None:
    """Each epoch has every sample once.

    `size` is the number of samples in an epoch, and `source` the raw arrays if the pipeline
    delivers them unchanged. With neither, the pipeline must tell its own size.

        missing-samples: epoch 1 has 990 of the 1,000 samples; 10 never came.
          Missing: source rows 99, 199, 299, ..., one in every 100: look for a slice that ends ...
    """
    arguments.whole("allow_dropped", allow_dropped, least=0)
    rows = source_of(source)
    expected = size if size is not None or rows is None else rows.size
    plan = plan_for(pipeline, reading, 2, detail="identity", size=expected)

    unknown = ValueError("This pipeline does not tell its size; pass size= or source=.")
    direct = not isinstance(pipeline, Recording) and not is_factory(pipeline)
    if expected is None and direct and loader_for(pipeline).structure.size is None:
        raise unknown

    def check(subject: Subject) -> Results:
        if subject.size is None:
            raise unknown
        return coverage.coverage(subject, allow_dropped)

    require(pipeline, plan, check, stated_size=size, stated_source=rows)


@public
def assert_shuffle_differs_per_epoch(pipeline: Any, **reading: Unpack[Reading]) -> None:
    """The order of the samples, and which of them share a batch, change from epoch to epoch.

    frozen-shuffle: epochs 1, 2 and 3 deliver all 60,000 samples in the same order.
    """
    plan = _compares_epochs(plan_for(pipeline, reading, 3, needs_several=True, detail="identity"))
    require(pipeline, plan, order.changing_order)


@public
def assert_no_out_of_range(pipeline: Any, **reading: Unpack[Reading]) -> None:
    """Each of `epochs` epochs (2 by default) gets all its `steps_per_epoch` steps.

    runs-out: the data ends at epoch 1, step 470: the epoch gets 469 of its 500 steps.
    """
    require(
        pipeline, plan_for(pipeline, reading, 2, needs_several=True, detail="count"), lambda _: ()
    )


@public
def assert_batch_count(pipeline: Any, n: int, **reading: Unpack[Reading]) -> None:
    """An epoch has `n` batches, counted, whatever `len` claims."""
    plan = plan_for(pipeline, reading, 1, detail="count", batches=arguments.whole("n", n))
    require(pipeline, plan, lambda subject: length.batch_count(subject, n))


@public
def assert_batch_size(
    pipeline: Any, n: int, *, allow_partial_last: bool = True, **reading: Unpack[Reading]
) -> None:
    """Every batch has `n` samples, but for the last of a pass if `allow_partial_last`."""
    arguments.whole("n", n)
    plan = plan_for(pipeline, reading, 1, detail="count")
    require(pipeline, plan, lambda subject: length.batch_size(subject, n, allow_partial_last))


@public
def assert_on_device(pipeline: Any, device: Any, **reading: Unpack[Reading]) -> None:
    """Every array of every batch is on `device`: `"cpu"`, `"gpu:1"`, or a list for replicas."""
    wanted, replicas = placement.parse_devices(device), isinstance(device, list | tuple)
    plan = plan_for(pipeline, reading, 1, detail="count")
    require(pipeline, plan, lambda subject: placement.placement(subject, wanted, replicas))


@public
def assert_batch_spec(
    pipeline: Any,
    spec: Any,
    *,
    allow_nan: bool | Collection[object] = False,
    **reading: Unpack[Reading],
) -> None:
    """Batches have the structure, shapes, dtypes and ranges of `spec`, and finite values.

    `spec` is a nest like the batch's, of `pc.Spec`, bare shapes or `tf.TensorSpec`.
    """
    leaves, allowed = specs.flatten(spec), arguments.nan_leaves(allow_nan)
    require(
        pipeline,
        plan_for(pipeline, reading, 1, detail="ranges"),
        lambda subject: [*specs.matches(subject, leaves), *content.finite(subject, allowed)],
    )


@public
def assert_well_shuffled(pipeline: Any, *, source: Any = None, **reading: Unpack[Reading]) -> None:
    """Positions and labels are mixed as in a true permutation.

    Positions are held against `source`, the pipeline's own arrays, or else the epoch before.
    """

    def check(subject: Subject) -> Results:
        frozen = list(order.changing_order(subject)) if len(subject.windows) > 1 else []
        if subject.source_ids is not None:  # one good order, kept, is still well mixed
            frozen = [r for r in frozen if not isinstance(r, Finding) or r.code == "unshuffled"]
        if not any(isinstance(result, Finding) for result in frozen):
            yield from mixing.mixing(subject)
        yield from frozen

    require(pipeline, plan_for(pipeline, reading, 3), check, stated_source=source_of(source))


@public
def assert_aligned(pipeline: Any, *, source: Any, **reading: Unpack[Reading]) -> None:
    """Each sample keeps the label, and the other fields, that it has in `source`."""
    if source is None:
        raise TypeError("source is None; pass the raw arrays, such as (x, y).")
    plan = plan_for(pipeline, reading, 2)
    require(pipeline, plan, alignment.alignment, stated_source=source_of(source))


@public
def assert_stable(pipeline: Any, **reading: Unpack[Reading]) -> None:
    """Every pass has the same samples in the same order, as evaluation needs."""
    plan = _compares_epochs(plan_for(pipeline, reading, 3, needs_several=True, evaluating=True))
    require(pipeline, plan, sameness.stable_order, training=False)


@public
def assert_augmentation_varies(pipeline: Any, **reading: Unpack[Reading]) -> None:
    """Random draws differ by epoch, by sample and by worker."""
    plan = _compares_epochs(plan_for(pipeline, reading, 3, needs_several=True))
    # A recording cannot be read further, so what needs many more epochs is not asked of it.
    strict = not isinstance(pipeline, Recording)
    require(pipeline, plan, augmentation.augmentation, augmented=True, strict=strict)
