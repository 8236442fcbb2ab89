"""Fingerprints of the stored inputs behind the samples, which augmentation cannot change."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline_checks.adapters import tensor_of
from pipeline_checks.adapters.fingerprint import Rows, as_rows, combine, fingerprints
from pipeline_checks.adapters.origin import Column, Origin, Store, as_path
from pipeline_checks.recording.data import Epoch, Leaf, Place, Samples
from pipeline_checks.recording.information import Information
from pipeline_checks.recording.layout import looks_like_label
from pipeline_checks.recording.observers.shapes import dtype_of
from pipeline_checks.recording.observers.statistics import changes_of

_FEWEST_INTEGERS = 8  # fewer may be indices, which each split counts from 0
_FEWEST_WORDS = 4  # fewer may be a name, which each split can use for a file of its own
_END_BYTES = 1 << 15  # of a file, only its size and so much of each end are compared
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Inputs:
    """One entry for each row of a store. A row that could not be read has no bits."""

    hashes: np.ndarray
    bits: np.ndarray
    form: object
    """`"files"`, or the columns' types and shapes. Only inputs of one form can be equal."""


_known: weakref.WeakKeyDictionary[Store, Inputs | None] = weakref.WeakKeyDictionary()


def _of_file(name: Any) -> bytes:
    """The same for a copy under another name."""
    with contextlib.suppress(OSError, TypeError, ValueError), open(name, "rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(_END_BYTES)
        file.seek(max(len(head), size - _END_BYTES))
        return b"%d %b%b" % (size, head, file.read())
    return b"unreadable " + os.fsencode(str(name))


def _holds_data(rows: Rows) -> bool:
    """False for what may only refer to the data: indices, and names that are no files."""
    if isinstance(rows, np.ndarray):
        return rows.dtype.kind in "fc" or rows[0].size >= _FEWEST_INTEGERS
    if all(isinstance(row, str) for row in rows):
        return np.median([len(row.split()) for row in rows]) >= _FEWEST_WORDS
    if all(isinstance(row, bytes) for row in rows):
        return _holds_data([row.decode("latin-1").replace("\0", " ") for row in rows])
    arrays = [row for row in rows if isinstance(row, np.ndarray)]
    if not arrays or arrays[0].dtype.kind in "fc":
        return bool(arrays)
    return np.median([row.size for row in arrays]) >= _FEWEST_INTEGERS


def _readers(store: Store, some: np.ndarray) -> list[Callable[[np.ndarray], Rows]]:
    """For each column that holds inputs, what reads them. A column of files stands alone."""

    def reader(column: Column) -> Callable[[np.ndarray], Rows]:
        return lambda rows: as_rows(_values(column(rows)))

    columns = [
        reader(column)
        for name, column in store.columns.items()
        if name != 1 and not looks_like_label((str(name),))
    ]
    for read in columns:
        if all(map(as_path, read(some[:4]))):
            return [lambda rows: list(map(_of_file, read(rows)))]  # noqa: B023
    return [read for read in columns if _holds_data(read(some))]


def _values(rows: Any) -> Any:
    return found.values() if (found := tensor_of(rows)) else rows


def _leaf(number: int, rows: Rows) -> Leaf:
    shape = rows.shape if isinstance(rows, np.ndarray) else (len(rows), None)
    first = Place(1, 1)
    return Leaf((number,), 0, {shape: first}, {dtype_of(rows) or "object": first})


def _read(store: Store) -> Inputs | None:
    if not store.size or store.of_records:
        return None
    some = np.unique(np.linspace(0, store.size - 1, min(store.size, _ROWS_AT_ONCE)).astype(int))
    if not (readers := _readers(store, some)):
        return None
    examples = {(number,): read(some) for number, read in enumerate(readers)}
    leaves = [_leaf(number, rows) for (number,), rows in examples.items()]
    information = Information(Samples(some, examples))
    hashes, bits = np.empty(store.size, np.uint64), np.zeros(store.size, np.float32)
    for start in range(0, store.size, _ROWS_AT_ONCE):
        part = np.arange(start, min(start + _ROWS_AT_ONCE, store.size))
        values = [read(part) for read in readers]
        hashes[part] = combine(map(fingerprints, values))
        for leaf, rows in zip(leaves, values):
            bits[part] += information.bits(leaf, changes_of(rows, leaf))
    form = "files" if store.path(0) else [(leaf.dtype, leaf.shape) for leaf in leaves]
    return Inputs(hashes, bits, form)


def inputs_of(origin: Origin, ids: np.ndarray) -> Inputs | None:
    """The stored inputs of these samples. None unless every store shows its own."""
    stores, rows = origin.locate(ids)
    hashes, bits = np.empty(len(ids), np.uint64), np.empty(len(ids), np.float32)
    form = None
    for number, store in enumerate(origin.stores):
        if store not in _known:
            _known[store] = None
            with contextlib.suppress(Exception):  # the user never said that these can be read
                _known[store] = _read(store)
        if (found := _known[store]) is None:
            return None
        here, form = stores == number, found.form
        hashes[here], bits[here] = found.hashes[rows[here]], found.bits[rows[here]]
    return Inputs(hashes, bits, form)


def stored_fingerprints(epoch: Epoch) -> np.ndarray | None:
    if epoch.stored is not None or epoch.origin is None or epoch.rows is None:
        return epoch.stored
    found = inputs_of(epoch.origin, epoch.rows)
    return found.hashes if found else None
