"""What an observer is given, and the arrays that observers keep."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline_checks.core.findings import Finding
from pipeline_checks.loaders.adapter import SparseRow
from pipeline_checks.loaders.fingerprint import Rows
from pipeline_checks.loaders.origin import Trace
from pipeline_checks.recording.epochs import Place, step_of
from pipeline_checks.recording.layout import Path

_BYTES_OF_AN_OBJECT = 64


@dataclass
class Batch:
    raw: Any
    """As the training loop gets it. Several small tf.data batches may come joined as one."""
    size: int
    trace: Trace | None
    place: Place


@dataclass
class Chunk:
    """The values of some consecutive batches. NumPy is quicker on them together."""

    rows: dict[Path, list[Rows]]
    """Each leaf's samples, in one piece for each run of batches of one shape."""
    sizes: np.ndarray
    start: int
    """The position of its first sample in the epoch."""
    first: Place
    ids: np.ndarray | None

    def place_of(self, row: int) -> Place:
        return Place(self.first.epoch, self.first.step - 1 + step_of(self.sizes, row))


class Observer:
    def begin_epoch(self) -> None:
        """Called before each epoch's batches."""

    def see_batch(self, batch: Batch) -> None:
        """Called for each batch, before the pipeline is asked for the next."""

    def see_chunk(self, chunk: Chunk) -> None:
        """Called with every sample's values, some batches at a time."""

    def end_epoch(self) -> None:
        """Called after each epoch's batches."""

    def findings(self) -> list[Finding]:
        return []


class Buffer:
    """A growing array with no cost per piece."""

    def __init__(self, dtype: type) -> None:
        self._bytes, self._dtype = bytearray(), np.dtype(dtype)

    def __len__(self) -> int:
        return len(self._bytes) // self._dtype.itemsize

    def extend(self, values: np.ndarray) -> None:
        self._bytes += np.ascontiguousarray(values, self._dtype).reshape(-1).data

    def array(self) -> np.ndarray:
        """A view. The buffer cannot grow while there is one."""
        return np.frombuffer(self._bytes, self._dtype)


def joined(pieces: list[Rows]) -> list[Rows]:
    """Neighbouring pieces of one shape and type as one."""

    def form(rows: Rows) -> Any:
        return (rows.shape[1:], rows.dtype) if isinstance(rows, np.ndarray) else None

    groups: list[Rows] = []
    for dense, run in itertools.groupby(pieces, form):
        parts = list(run)
        if len(parts) == 1:
            groups.append(parts[0])
        else:
            groups.append(np.concatenate(parts) if dense else [r for part in parts for r in part])
    return groups


def flattened(rows: np.ndarray) -> np.ndarray:
    """One row of real numbers for each sample. A complex number gives two."""
    flat = rows.reshape(len(rows), rows.size // max(len(rows), 1))
    return np.ascontiguousarray(flat).view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def bytes_of(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(bytes_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, SparseRow):
        return value.at.nbytes + value.values.nbytes
    if isinstance(value, str | bytes):
        return len(value)
    return getattr(value, "nbytes", _BYTES_OF_AN_OBJECT)
