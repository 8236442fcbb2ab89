"""A later epoch of unchanged samples, made from the first one's record and the new order."""

from __future__ import annotations

import dataclasses

import numpy as np

from pipeline_checks.recording.epochs import Column, Epoch, Samples
from pipeline_checks.recording.summaries.table import TableColumn


def replayed(first: Epoch, later: Epoch) -> Epoch:
    """`first` holds each row of the source once, and `later` has ids alone.

    No whole samples are kept of it, since they would be those of `first`.
    """
    assert first.rows is not None
    assert later.rows is not None
    before = np.argsort(first.rows)[later.rows]
    columns = {path: _reordered(column, before) for path, column in first.columns.items()}
    return dataclasses.replace(later, columns=columns, kept=Samples())


def _reordered(column: Column, order: np.ndarray) -> Column:
    if isinstance(column, TableColumn):
        return TableColumn(column.parts, order)
    changes = column.changes[order] if len(column.changes) else column.changes
    return Column(column.hashes[order], changes=changes)
