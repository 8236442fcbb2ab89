"""The stored values of a tf.data source, as the columns of a `Store`."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.util import nest

from pipeline_checks.loaders.origin import Column


def columns_of(arrays: Any) -> dict[str, Column]:
    """Each array under a name that says whether it is a label."""
    return {
        f"label_{path}" if path[:1] == (1,) else "_".join(map(str, path)): _column(leaf)
        for path, leaf in nest.flatten_with_tuple_paths(arrays)
    }


def _column(leaf: Any) -> Column:
    if leaf.dtype in (tf.string, tf.bfloat16):
        return lambda rows: tf.gather(leaf, rows).numpy()
    return lambda rows: np.asarray(memoryview(leaf)).take(rows, axis=0)


def range_column(dataset: Any) -> Column:
    start, step = int(dataset._start), int(dataset._step)
    return lambda rows: start + step * rows
