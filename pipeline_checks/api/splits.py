"""The training and validation pipelines that the audit's arguments describe."""

from __future__ import annotations

from typing import Any

from pipeline_checks.core import arguments
from pipeline_checks.loaders.arrays import ArraysAdapter, are_arrays, is_nest_of_arrays


def splits(
    pipeline: Any, validation: Any, share: float | None, batch_size: int | None, shuffle: bool
) -> tuple[Any, Any]:
    """Arrays become pipelines that read them as `fit` does. Anything else stays as it is."""
    arguments.whole_or_none("batch_size", batch_size)
    if share is not None:
        if not arguments.positive("validation_split", share) < 1:
            raise ValueError(f"validation_split is {share}; pass a share below 1, such as 0.2.")
        if validation is not None:
            raise TypeError("There are two validation sets; pass validation or validation_split.")
    said_to_be_arrays = share is not None or (batch_size is not None and type(pipeline) is not list)
    fits = are_arrays(pipeline) or (said_to_be_arrays and is_nest_of_arrays(pipeline))
    held_out = are_arrays(validation) or (
        fits and type(validation) is tuple and is_nest_of_arrays(validation)
    )
    if not fits and (share is not None or (batch_size is not None and not held_out)):
        raise TypeError(
            f"{'validation_split' if share else 'batch_size'} is for arrays, and the pipeline is a "
            f"{type(pipeline).__name__}; pass (x, y), or leave that argument out."
        )
    if held_out:
        validation = ArraysAdapter(validation, batch_size, shuffle=False)
    if not fits:
        return pipeline, validation
    arrays = ArraysAdapter(pipeline, batch_size, shuffle)
    return (arrays, validation) if share is None else arrays.split(share)
