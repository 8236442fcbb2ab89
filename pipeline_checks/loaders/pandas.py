"""Data frames as batches: each column is a leaf, and the index is no part of a sample."""

from __future__ import annotations

from typing import Any

import pandas as pd


def fields(batch: Any) -> dict[Any, Any] | None:
    if not isinstance(batch, pd.DataFrame):
        return None
    names = batch.columns if batch.columns.is_unique else range(batch.shape[1])
    return {name: column for name, (_, column) in zip(names, batch.items())}
