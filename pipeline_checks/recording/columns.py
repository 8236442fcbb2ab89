"""Reduces one leaf, a group of batches at a time, to its fingerprints and a few of its values."""

from __future__ import annotations

import functools

import numpy as np

from pipeline_checks.recording import padding
from pipeline_checks.recording.data import Column, Leaf
from pipeline_checks.recording.fingerprint import Rows, fingerprints
from pipeline_checks.recording.padding import Padding

_EXAMPLES = 512
_BYTES_OF_EXAMPLES = 1 << 25
_LOOKED_AT = 64
_PROBES = 16
_PROBED_SAMPLES = 200_000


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


@functools.cache
def _places(width: int, count: int) -> np.ndarray:
    """Spread over a row, and off any regular grid, so that they meet every channel and column."""
    if width <= count:
        return np.arange(width)
    return np.sort((np.arange(count) * 0.6180339887 % 1 * width).astype(np.intp))


def _fit(values: np.ndarray, width: int) -> np.ndarray:
    missing = width - values.shape[1]
    return np.pad(values, ((0, 0), (0, missing))) if missing > 0 else values[:, :width]


def flattened(rows: np.ndarray) -> np.ndarray:
    flat = rows.reshape(len(rows), rows.size // max(len(rows), 1))
    return flat.real if flat.dtype.kind == "c" else flat


def _changes(flat: np.ndarray) -> np.ndarray:
    return np.count_nonzero(flat[:, 1:] != flat[:, :-1], axis=1) + 1


def _extent(value: object) -> int:
    """Characters of text, or their like in bytes of numbers."""
    if isinstance(value, dict | list):
        return sum(map(_extent, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return 2 * value.size
    return len(value) if isinstance(value, str | bytes) else 1


@functools.cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out anew each time


def dtype_of(rows: Rows) -> str | None:
    if isinstance(rows, np.ndarray):
        return _name(rows.dtype)
    for row in rows:
        if isinstance(row, np.ndarray):
            if row.size:  # an empty list has no type of its own
                return _name(row.dtype)
        elif isinstance(row, str | bytes):
            return "str"
        elif isinstance(row, list | dict):
            return "object"
    return None


class _EpochBuffers:
    def __init__(self) -> None:
        self.plain = Buffer(np.uint64)
        self.unpadded: Buffer | None = None
        self.probes, self.changes = Buffer(np.float32), Buffer(np.uint16)


class ColumnBuilder:
    """Whether padding depends on the batch may only show later, so both readings are kept."""

    def __init__(self, leaf: Leaf, probed: bool, given: Padding | None) -> None:
        self.leaf, self.padding = leaf, given
        self.settled = given is not None
        """No padding is looked for any more."""
        self._given, self._probed = given, probed
        self._probe_width = self._hashed_bytes = 0
        self._epochs: list[_EpochBuffers] = []

    def begin_epoch(self) -> None:
        self._epochs.append(_EpochBuffers())

    def look_for_padding(self, groups: list[Rows], left: bool) -> None:
        if not self.settled and (found := padding.guess(groups, left, None in self.leaf.shape)):
            trivial = found == (False, 0) and len(self.leaf.shape) == 1
            self.padding, self.settled = None if trivial else found, True

    def settle(self) -> None:
        """Keep to one reading from here on."""
        self.padding = self._given = self._padding_in_use()
        self.settled = True

    def _padding_in_use(self) -> Padding | None:
        return self.padding if None in self.leaf.shape else self._given

    def hash(self, rows: Rows) -> np.ndarray:
        return padding.unpadded(rows, self.padding) if self.padding else fingerprints(rows)

    def add(self, rows: Rows) -> None:
        epoch = self._epochs[-1]
        if self.padding and isinstance(rows, np.ndarray) and epoch.unpadded is None:
            epoch.unpadded = Buffer(np.uint64)
            epoch.unpadded.extend(epoch.plain.array())
        if epoch.unpadded is not None:
            epoch.unpadded.extend(self.hash(rows))
        seen = len(epoch.plain)
        epoch.plain.extend(fingerprints(rows))
        examples = self.leaf.examples
        enough = _EXAMPLES if self._probed or self._hashed_bytes < _BYTES_OF_EXAMPLES else 0
        wanted = max(0, enough - (0 if examples is None else len(examples)))
        self._hashed_bytes += getattr(rows, "nbytes", 0)
        if not (self._probed or wanted) or not len(rows):
            return
        values, changes = self._look(rows if self._probed else rows[:wanted])
        if examples is None:
            self.leaf.examples = values[:wanted].astype(np.float64)
            self._probe_width = min(_PROBES, values.shape[1])
        elif wanted:
            self.leaf.examples = np.vstack([examples, _fit(values[:wanted], examples.shape[1])])
        if self._probed:
            epoch.changes.extend(np.minimum(changes, 2**16 - 1))
            if seen < _PROBED_SAMPLES:
                probes = values[: _PROBED_SAMPLES - seen, _places(values.shape[1], _PROBES)]
                with np.errstate(over="ignore"):
                    epoch.probes.extend(_fit(probes, self._probe_width))

    def _look(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Some values of each row, and how often neighbours differ. Text shows its length."""
        if isinstance(rows, np.ndarray):
            flat = flattened(rows)
            if flat.shape[1] == 1:
                return flat, np.ones(len(flat), int)
            tokens = rows.ndim == 2 and rows.dtype.kind in "iu" and rows.itemsize > 1
            if tokens or None in self.leaf.shape:
                return _fit(flat, max(1, min(flat.shape[1], _LOOKED_AT))), _changes(flat)
            values = _fit(
                flat[:, _places(flat.shape[1], _LOOKED_AT)], max(1, min(flat.shape[1], _LOOKED_AT))
            )
            return values, _changes(values)
        if not any(isinstance(row, np.ndarray) for row in rows):
            lengths = np.array([_extent(row) for row in rows])
            return lengths[:, None], lengths
        values, changes = np.zeros((len(rows), _LOOKED_AT)), np.ones(len(rows), int)
        for index, row in enumerate(rows):
            if isinstance(row, np.ndarray) and row.size:
                found, change = self._look(row[None])
                values[index, : found.shape[1]], changes[index] = found[0], change[0]
        return values, changes

    def column(self, epoch: int) -> Column:
        buffers = self._epochs[epoch]
        self.leaf.padding = self._padding_in_use()
        unpadded = buffers.unpadded if self.leaf.padding else None
        hashes = (buffers.plain if unpadded is None else unpadded).array()
        if not self._probed:
            return Column(hashes)
        probes = buffers.probes.array().reshape(-1, max(self._probe_width, 1))
        return Column(hashes, probes, buffers.changes.array())

    def forget(self) -> None:
        self._epochs.clear()
