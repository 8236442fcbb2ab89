"""Arrow tables, as batches whose columns are leaves and as the rows of a Hugging Face dataset."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline_checks.loaders.adapter import Tensor
from pipeline_checks.loaders.origin import Column, Store

_tables: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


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


def table_of(dataset: Any) -> tuple[Store, np.ndarray | None]:
    """The Arrow table behind a `Dataset`, and the rows that it selects if it does not take all."""
    table = dataset.data.table
    columns = {name: _column(table.column(name)) for name in table.column_names}
    # Splits and views each get their own Python objects, but they share the table's memory.
    buffers = (b for column in table.columns for c in column.chunks[:1] for b in c.buffers() if b)
    identity = (table.num_rows, *(buffer.address for buffer in buffers))
    store = Store(table.num_rows, columns, _tables.setdefault(identity, dataset.data))
    rows = dataset._indices
    return store, None if rows is None else rows.column(0).to_numpy().astype(np.int64)


def _plain(value: Any) -> Any:
    """A long list of numbers is far quicker to get as an array."""
    kind = str(getattr(value.type, "value_type", ""))
    numbers = value.is_valid and kind.startswith(("int", "uint", "float", "double"))
    return value.values.to_numpy(zero_copy_only=False) if numbers else value.as_py()


def _column(values: Any) -> Column:
    def read(rows: np.ndarray) -> list[Any]:
        found = [_plain(values[row]) for row in rows.tolist()]
        # An Image or Audio column holds a file's content, or else its path.
        media = isinstance(found[0], dict) and found[0].keys() == {"bytes", "path"}
        return [each and (each["bytes"] or each["path"]) for each in found] if media else found

    return read
