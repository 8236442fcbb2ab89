"""Data frames as batches: each column is a leaf, and the index is no part of a sample."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from pipeline_checks.loaders.adapter import Tensor


def tensor(leaf: Any) -> Tensor | None:
    """A column of a nullable type gives numbers, whether or not this batch has a gap in it."""
    if not isinstance(leaf, pd.Series):
        return None
    if not hasattr(leaf.dtype, "numpy_dtype") or leaf.dtype.kind not in "biuf":
        return Tensor(leaf.shape, "cpu:0", lambda: np.asarray(leaf))
    if leaf.hasnans:
        return Tensor(leaf.shape, "cpu:0", lambda: leaf.to_numpy(np.float64, na_value=np.nan))
    return Tensor(leaf.shape, "cpu:0", lambda: leaf.to_numpy(leaf.dtype.numpy_dtype))


def fields(batch: Any) -> dict[Any, Any] | None:
    if not isinstance(batch, pd.DataFrame):
        return None
    names = batch.columns if batch.columns.is_unique else range(batch.shape[1])
    return {name: column for name, (_, column) in zip(names, batch.items())}
