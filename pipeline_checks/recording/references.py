"""The names or indices by which samples are loaded, which can be compared without loading any."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline_checks.loaders.origin import Column, Origin, Store, as_path
from pipeline_checks.recording.inputs import input_columns, some_rows, values_of

_UNIQUE = 0.9


def _reference_column(store: Store) -> Column | None:
    """The column of file names, or else the first of whole numbers or names that do not repeat."""
    if not store.size or store.of_records:
        return None
    some, found = some_rows(store.size), []
    for column in input_columns(store):
        values = np.asarray(values_of(column(some)))
        is_name = values.dtype.kind in "OSU" and isinstance(
            values.flat[0], str | bytes | os.PathLike
        )
        if values.ndim == 1 and (is_name or values.dtype.kind in "iu"):
            if is_name and as_path(values[0]):
                return column
            found += [column] if len(set(values.tolist())) > _UNIQUE * len(some) else []
    return next(iter(found), None)


def _hashed_references(values: Any, short: bool) -> np.ndarray:
    if not isinstance(values[0], str | bytes | os.PathLike):
        return np.asarray(values).astype(np.uint64)
    names = map(os.fsencode, values)
    if short:
        names = (name.rpartition(os.sep.encode())[2] for name in names)  # type: ignore[assignment]
    elif as_path(values[0]) and not os.path.isabs(values[0]):
        names = map(os.path.abspath, names)
    return np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(values))


_references: weakref.WeakKeyDictionary[Store, dict[bool, np.ndarray]] = weakref.WeakKeyDictionary()


def references_of(origin: Origin, ids: np.ndarray, short: bool = False) -> np.ndarray | None:
    """A number for the name or index by which each sample is loaded. `short` drops the folders."""
    stores, rows = origin.locate(ids)
    found = np.empty(len(ids), np.uint64)
    for number, store in enumerate(origin.stores):
        known = _references.setdefault(store, {})
        with contextlib.suppress(Exception):
            if short not in known and (column := _reference_column(store)):
                known[short] = _hashed_references(
                    values_of(column(np.arange(store.size or 0))), short
                )
        if short not in known:
            return None
        found[stores == number] = known[short][rows[stores == number]]
    return found
