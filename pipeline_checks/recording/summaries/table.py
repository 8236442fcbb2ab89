"""Keeps the columns of a wide table, in about as much memory as the table itself takes.

The numbers stay in their own type. A later epoch only keeps which rows of the first it gave.
"""

from __future__ import annotations

import collections

import numpy as np

from pipeline_checks.loaders.fingerprint import Rows, combine, fingerprints
from pipeline_checks.recording.epochs import Column, Leaf
from pipeline_checks.recording.layout import Path
from pipeline_checks.recording.summaries.base import Chunk, Observer

_FEWEST_COLUMNS = 16


class TableColumn(Column):
    """`order` picks from the joined `parts`. None takes them as they are."""

    def __init__(self, parts: list[np.ndarray], order: np.ndarray | None) -> None:
        empty = Column(np.empty(0, np.uint64))
        self.parts: list[np.ndarray]
        self.order: np.ndarray | None
        vars(self).update(sketches=empty.sketches, changes=empty.changes, parts=parts, order=order)

    @property
    def hashes(self) -> np.ndarray:
        hashes = np.concatenate([np.empty(0, np.uint64), *map(fingerprints, self.parts)])
        return hashes if self.order is None else hashes[self.order]


def _numbers(rows: Rows) -> np.ndarray:
    """A batch in which the leaf is no longer a number has its fingerprints stand in."""
    is_plain = isinstance(rows, np.ndarray) and rows.ndim == 1
    return np.asarray(rows) if is_plain else fingerprints(rows)


def _in_one_part(parts: list[np.ndarray]) -> list[np.ndarray]:
    is_alike = len(parts) > 1 and len({part.dtype for part in parts}) == 1
    return [np.concatenate(parts)] if is_alike else parts


class Table(Observer):
    def __init__(self) -> None:
        self._paths: list[Path] = []
        self._new: list[dict[Path, list[np.ndarray]]] = []
        """For each epoch, the rows that the first one lacks."""
        self._orders: list[list[np.ndarray]] = []
        self._first_rows: list[np.ndarray] = []
        self._known = np.empty(0, np.uint64)
        self._places = np.empty(0, np.intp)
        self._kept = 0

    def take_over(self, leaves: list[Leaf]) -> list[Path]:
        """Before the first chunk: the leaves that are one number each, if there are many."""
        found = [leaf.path for leaf in leaves if leaf.shape == () and leaf.numeric]
        self._paths = found if len(found) >= _FEWEST_COLUMNS else []
        return self._paths

    def begin_epoch(self) -> None:
        if len(self._new) == 1 and self._first_rows:
            rows = np.concatenate(self._first_rows)
            self._places = np.argsort(rows)
            self._known, self._first_rows = rows[self._places], []
        self._new.append(collections.defaultdict(list))
        self._orders.append([])
        self._kept = len(self._known)

    def see_chunk(self, chunk: Chunk) -> None:
        if not self._paths:
            return
        columns = {path: list(map(_numbers, chunk.rows[path])) for path in self._paths}
        rows = combine(np.concatenate(list(map(fingerprints, parts))) for parts in columns.values())
        is_new = np.ones(len(rows), bool)
        if len(self._new) == 1:
            self._first_rows.append(rows)
        elif len(self._known):
            at = np.minimum(self._known.searchsorted(rows), len(self._known) - 1)
            order, is_new = self._places[at], self._known[at] != rows
            order[is_new] = self._kept + np.arange(is_new.sum())
            self._kept += int(is_new.sum())
            self._orders[-1].append(order)
        for path, parts in columns.items() if is_new.any() else ():
            wanted = np.split(is_new, np.cumsum(list(map(len, parts)))[:-1])
            self._new[-1][path] += [part[chosen] for part, chosen in zip(parts, wanted)]

    def end_epoch(self) -> None:
        for parts in self._new[-1].values():
            parts[:] = _in_one_part(parts)
        self._orders[-1] = _in_one_part(self._orders[-1])

    def of(self, epoch: int) -> dict[Path, Column]:
        new, orders = self._new[epoch], _in_one_part(self._orders[epoch])
        first = self._new[0] if orders else collections.defaultdict(list)
        order = orders[0] if orders else None
        return {path: TableColumn(first[path] + new[path], order) for path in self._paths}
