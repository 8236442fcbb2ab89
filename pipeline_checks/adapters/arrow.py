"""Arrow tables and record batches: each column is a leaf."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from pipeline_checks.adapters.base import Tensor


def values_of(column: Any) -> Any:
    """Numbers and times as an array, with NaN for a null; anything else as a list."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_temporal)
    if any(test(column.type) for test in tests):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()


def tensor(leaf: Any) -> Tensor | None:
    if not isinstance(leaf, pa.Array | pa.ChunkedArray):
        return None
    return Tensor((len(leaf),), "cpu:0", lambda: values_of(leaf))


def fields(batch: Any) -> dict[Any, Any] | None:
    if not isinstance(batch, pa.Table | pa.RecordBatch):
        return None
    names = batch.schema.names
    return dict(zip(names if len(set(names)) == len(names) else range(len(names)), batch.columns))
