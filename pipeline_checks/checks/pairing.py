"""Whether the parts of a sample that are stored apart stay together: zipped inputs, file lists."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator

import numpy as np

from pipeline_checks.checks.observed import Observed, suspect_for
from pipeline_checks.core.display import count
from pipeline_checks.core.findings import Finding
from pipeline_checks.loaders.origin import Origin, Pairing, Store, as_path

_CODE = "misaligned"
_SORT_BOTH = "sort both lists by the same key, or derive each file's name from its partner's."
_FEWEST_PAIRS = 4
_NUMBER = re.compile(r"\d+")


def out_of_step(observed: Observed) -> Iterator[Finding]:
    first = observed.recording.epochs[0]
    if first.origin is None or first.rows is None:
        return
    for number, pairing in enumerate(first.origin.pairings if first.zipped else ()):
        yield from itertools.islice(_zipped(observed, number, pairing), 1)
    for store in first.origin.stores:
        for ours, theirs in itertools.combinations(_file_lists(store), 2):
            yield from _listed_apart(observed, ours, theirs)


def _file_lists(store: Store) -> list[list[str]]:
    if not store.size or store.of_records:
        return []
    files = [each for each in store.columns.values() if as_path(each(np.array([0]))[0])]
    if len(files) < 2:
        return []
    return [list(map(os.fsdecode, column(np.arange(store.size)))) for column in files]


def _only_file_list(origin: Origin) -> list[str] | None:
    store, *others = origin.stores
    if others or store.of_records or not store.size or len(store.columns) != 1:
        return None
    (column,) = store.columns.values()
    return list(map(os.fsdecode, column(np.arange(store.size)))) if store.path(0) else None


def _partners(ours: list[str], theirs: list[str]) -> np.ndarray | None:
    """For each of `ours`, the one of `theirs` with the same name or number, if each has one."""
    stems = [[os.path.basename(path).partition(".")[0] for path in each] for each in (ours, theirs)]
    numbers = [[tuple(map(int, _NUMBER.findall(stem))) for stem in each] for each in stems]
    for here, there in (stems, numbers):
        rows = {key: row for row, key in enumerate(there)}
        if len(rows) == len(here) == len(there) >= _FEWEST_PAIRS and rows.keys() == set(here):
            return np.array([rows[key] for key in here])
    return None


def _may_be_unpaired(observed: Observed) -> bool:
    """Unpaired translation reads two folders of like pictures, which may be numbered alike."""
    forms = [(leaf.shape, leaf.dtype) for leaf in observed.recording.per_sample if not leaf.scalar]
    return len(set(forms)) < len(forms)


def _listed_apart(observed: Observed, ours: list[str], theirs: list[str]) -> Iterator[Finding]:
    if set(ours) == set(theirs) or (partners := _partners(ours, theirs)) is None:
        return
    if len(wrong := np.flatnonzero(partners != np.arange(len(ours)))):
        row = int(wrong[0])
        message = (
            f"two lists hold files of the same names, but {len(wrong):,} of the "
            f"{count(len(ours), 'row')} differ: {ours[row]} stands beside {theirs[row]}."
        )
        # A dataset's own code may look each partner up by name.
        unsure = _may_be_unpaired(observed) or observed.recording.epochs[0].origin.stores[0].guessed  # type: ignore[union-attr]
        yield Finding(_CODE, message, _SORT_BOTH, is_warning=unsure)


def _zipped(observed: Observed, number: int, pairing: Pairing) -> Iterator[Finding]:
    for epoch_number, epoch in enumerate(observed.recording.epochs, 1):
        if epoch.origin is None or epoch.rows is None or number >= len(epoch.zipped):
            continue
        ours, theirs = epoch.rows.astype(np.int64), epoch.zipped[number].astype(np.int64)
        files = _only_file_list(epoch.origin), _only_file_list(pairing.origin)
        partners = None
        if files[0] and files[1] and set(files[0]) != set(files[1]):
            partners = _partners(files[0], files[1])
        if partners is not None:
            wrong = np.flatnonzero(partners[ours] != theirs)
        elif pairing.role == "field" and np.ptp(theirs - ours):  # a fixed offset is a forecast
            wrong = np.flatnonzero(ours != theirs)
        else:
            continue
        if len(wrong):
            example = epoch.sample_name(int(wrong[0])), pairing.origin.name(int(theirs[wrong[0]]))
            message = (
                f"in epoch {epoch_number}, zip() pairs {len(wrong):,} of the "
                f"{count(epoch.samples, 'sample')} with another's part: {example[0]} comes with "
                f"{example[1]} of the other input."
            )
            yield _at_the_zip(observed, message, pairing, epoch_number)


def _at_the_zip(observed: Observed, message: str, pairing: Pairing, epoch: int) -> Finding:
    unsure = pairing.role != "field" and _may_be_unpaired(observed)
    found = observed.finding(_CODE, message, epoch=epoch, is_warning=unsure)
    if pairing.at is None or suspect_for(observed.structure, _CODE):
        return found
    fix = "list both inputs in one order, and zip them before any shuffle or filter."
    return dataclasses.replace(found, stages=observed.structure.stages, at=pairing.at, fix=fix)
