"""Which sample is which: by the user's key, by traced ids, or else by content."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.tally import among, distinct
from pipeline_checks.recording.epochs import Epoch
from pipeline_checks.recording.layout import Path
from pipeline_checks.recording.recording import Recording

View = Callable[[Epoch], np.ndarray]
"""From an epoch to one number for each of its samples."""
_COMPARED = 100_000  # samples of each epoch; two such prefixes of ImageNet still share thousands
_MOVED = 0.1  # above this share, content that turns up under other ids is no accident
_FEWEST_TO_AGREE = 4
_FEWEST_TO_RESEMBLE, _RESEMBLING = 6, 256
_STANDARD_ERRORS = 3.5  # unrelated samples reach this once in 4,000 tries


class Kind(enum.StrEnum):
    KEY = "key"
    TRACED = "traced"
    CONTENT = "content"
    UNKNOWN = "unknown"
    """Nothing that comes again in the next epoch tells the samples apart."""


@dataclass(frozen=True)
class Identity:
    kind: Kind
    of: View
    paths: Sequence[Path] = ()
    """The leaves that the ids are fingerprints of, if they are."""
    is_all_content: bool = False
    """True if the ids are fingerprints of all the leaves, so that any change makes a new id."""
    is_confirmed: bool = True
    """False for traced ids if nothing shows that an index gives the same sample each time."""
    uniqueness: Callable[[], bool] = lambda: True
    """Works out `is_unique`, which takes a while and which a healthy pipeline seldom needs."""

    @property
    def is_known(self) -> bool:
        return self.kind != Kind.UNKNOWN

    @property
    def is_exact(self) -> bool:
        return self.kind in (Kind.KEY, Kind.TRACED)

    @functools.cached_property
    def is_unique(self) -> bool:
        """True if different samples never share an id, so a repeated id proves a duplicate."""
        return self.is_known and self.uniqueness()


def traced_ids(epoch: Epoch) -> np.ndarray:
    return np.empty(0, np.uint64) if epoch.rows is None else epoch.rows


def exact_identity(recording: Recording, labels: Collection[Path]) -> Identity | None:
    """None if there is no key, and no traced id that the content bears out.

    An index need not stand for one sample: a dataset may ignore it, or reorder its own rows.
    """
    if recording.keyed:
        return Identity(Kind.KEY, lambda epoch: epoch.ids)
    if not recording.traced:
        return None
    first, *later = [epoch for epoch in recording.epochs if epoch.samples] or recording.epochs[:1]
    origin = first.origin
    shows_its_rows = origin is not None and all(
        store.columns and store.owner is not None and not store.guessed for store in origin.stores
    )
    if not first.columns:
        return Identity(Kind.TRACED, traced_ids, is_confirmed=recording.ids_are_confirmed)
    if not later or (shows_its_rows and later[0].origin is origin):
        return Identity(Kind.TRACED, traced_ids, is_confirmed=shows_its_rows)
    follows = _content_follows_ids(recording, first, later[0], labels)
    if follows is False or (follows is None and not recording.same_stores):
        return None
    is_confirmed = follows or shows_its_rows or _look_alike(first, later[0])
    return Identity(Kind.TRACED, traced_ids, is_confirmed=is_confirmed)


def _look_alike(a: Epoch, b: Epoch) -> bool:
    """Whether an id's augmented sample resembles itself in another epoch more than it does others.

    Noise leaves a sample's values near each other. Crops and flips at least leave their mean.
    """
    ours, theirs = (traced_ids(epoch)[epoch.kept.positions] for epoch in (a, b))
    _, old, new = np.intersect1d(ours, theirs, return_indices=True)
    for path, rows in a.kept.values.items() if len(old) >= _FEWEST_TO_RESEMBLE else ():
        pairs = [(rows[i], b.kept.values[path][j]) for i, j in zip(old[:_RESEMBLING], new)]
        if not all(_has_numbers(row) for pair in pairs for row in pair):
            continue
        for summary in (_spread_values, _mean):
            before, after = (np.array([summary(pair[side]) for pair in pairs]) for side in (0, 1))
            distances = np.abs(before[:, None] - after).sum(2)
            nearer = (distances.diagonal()[:, None] < distances).sum(1) / (len(pairs) - 1)
            if (nearer.mean() - 0.5) * np.sqrt(12 * len(pairs)) > _STANDARD_ERRORS:
                return True
    return False


def _spread_values(row: np.ndarray) -> np.ndarray:
    return row.ravel()[np.linspace(0, row.size - 1, 32).astype(int)].real.astype(float)


def _mean(row: np.ndarray) -> np.ndarray:
    return row.real.mean(dtype=float)[None]


def _has_numbers(row: object) -> bool:
    return isinstance(row, np.ndarray) and row.size > 1 and row.dtype.kind in "biufc"


def _content_follows_ids(
    recording: Recording, a: Epoch, b: Epoch, labels: Collection[Path]
) -> bool | None:
    """Whether an id has the same content in two epochs. None if augmentation hides the answer."""
    ours, theirs = (traced_ids(epoch)[:_COMPARED] for epoch in (a, b))
    _, old, new = np.intersect1d(ours, theirs, return_indices=True)
    inputs: set[bool | None] = set()
    others: set[bool | None] = set()
    for path, column in a.columns.items():
        leaf = recording.leaves.get(path)
        small = leaf is not None and (path in labels or (leaf.scalar and leaf.numeric))
        before, after = column.hashes[old], b.columns[path].hashes[new]
        answer = _stays(before, after)
        known = among(after, column.hashes)
        # Mixup leaves a few labels as they are in the data, and makes new ones of the others.
        if not answer and (known & (before != after)).sum() > _MOVED * len(old):
            answer = False if not small or known.mean() > 0.9 else None
        (others if small else inputs).add(answer)
    for answers in (inputs, others):
        if answers - {None}:
            return True in answers
    return None


def _stays(before: np.ndarray, after: np.ndarray) -> bool | None:
    """True if one leaf's values stay with their ids more often than chance would have it."""
    if distinct(before) < 2:
        return None
    same = before == after
    by_chance = float((np.unique(before, return_counts=True)[1] ** 2).sum()) / len(before) ** 2
    evidence = chance.of_count(int(same.sum()), len(same), by_chance)
    agree = (same.all() and len(same) >= _FEWEST_TO_AGREE) or evidence > chance.CONVINCING
    return True if agree else None
