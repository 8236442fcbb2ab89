"""The inputs that a pipeline starts from, which say what a sample is however it is augmented."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline_checks.loaders.base import Structure, Tensor
from pipeline_checks.recording.data import Recording
from pipeline_checks.recording.fingerprint import as_rows
from pipeline_checks.recording.layout import is_label
from pipeline_checks.recording.recorder import Recorder
from pipeline_checks.recording.source import Source

_FEWEST_VALUES = 4
_FEWEST_INTEGERS = 16  # fewer may be indices, which each split counts from 0
_END_BYTES = 1 << 15
_ROWS_AT_ONCE = 256


def _of_file(name: str | bytes) -> bytes:
    """Its size and both its ends, so that a copy under another name is the same."""
    with open(name, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_END_BYTES)
        file.seek(max(len(head), size - _END_BYTES))
        return b"%d %b%b" % (size, head, file.read())


def _reader(leaf: Tensor) -> Callable[[Any], Any] | None:
    """What gives the data in some of a leaf's rows. None if they may only refer to it."""
    rows = as_rows(leaf.values()[:_ROWS_AT_ONCE])
    if isinstance(rows, np.ndarray):
        fewest = _FEWEST_VALUES if rows.dtype.kind == "f" else _FEWEST_INTEGERS
        return as_rows if math.prod(rows.shape[1:]) >= fewest else None
    if not all(isinstance(row, str | bytes) for row in rows):
        return None
    if all(map(os.path.isfile, rows)):
        return lambda names: list(map(_of_file, as_rows(names)))
    sentences = np.median([len(row.split()) for row in rows]) >= _FEWEST_VALUES
    return as_rows if sentences else None


def inputs_of(source: Source) -> Recording | None:
    """One pass over the source's inputs, if it holds any, or the names of their files."""
    inputs = {
        f"input {number}": (read, leaf.values())
        for number, (path, leaf) in enumerate(source.leaves.items())
        if not is_label(path) and (read := _reader(leaf))
    }
    if not inputs:
        return None
    recorder = Recorder("values", None, True, {})
    recorder.structure = Structure(batch_size=min(source.size, _ROWS_AT_ONCE), rigid=True)
    recorder.begin_epoch()
    for start in range(0, source.size, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        try:
            batch = {name: read(values[rows]) for name, (read, values) in inputs.items()}
        except OSError:  # the pipeline passes over such a file, or it would have failed
            return None
        recorder.add(batch)
    recorder.end_epoch(fresh=True, complete=True)
    return Recording(recorder.epochs(), recorder.leaves, recorder.structure, "restart", None)
