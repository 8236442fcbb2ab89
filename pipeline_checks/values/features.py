"""Turns the inputs of two splits into short vectors that lie close for like samples."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks import leaf_kinds
from pipeline_checks.checks.observed import Observed
from pipeline_checks.loaders.fingerprint import scramble
from pipeline_checks.recording.epochs import Leaf
from pipeline_checks.recording.pictures import resized
from pipeline_checks.recording.summaries.reservoir import take

_SIDE = 8
_WORDS = 1024
_WIDEST_TABLE = 2048


def _of_pictures(rows: list[np.ndarray]) -> np.ndarray | None:
    pictures = leaf_kinds.as_pictures(rows)
    small = [[resized(p[..., c], _SIDE, _SIDE) for c in range(p.shape[2])] for p in pictures]
    return np.reshape(small, (len(rows), -1)) if pictures else None


def _of_tokens(rows: list[np.ndarray]) -> np.ndarray:
    present = np.zeros((len(rows), _WORDS), np.float32)
    for words, row in zip(present, rows):
        words[scramble(row.astype(np.uint64)) % np.uint64(_WORDS)] = 1
    return present


def _raw(
    observed: Observed, leaves: list[Leaf], chosen: np.ndarray, kind: str
) -> np.ndarray | None:
    values = leaf_kinds.kept(observed).values
    if not all(leaf.path in values for leaf in leaves):
        return None
    parts = [take(values[leaf.path], chosen) for leaf in leaves]
    if kind == "table":
        tables = [part.reshape(len(part), -1) for part in parts if isinstance(part, np.ndarray)]
        return np.hstack(tables).real.astype(np.float32) if len(tables) == len(parts) else None
    if not all(isinstance(row, np.ndarray) for row in parts[0]):
        return None
    return _of_pictures(list(parts[0])) if kind == "pictures" else _of_tokens(list(parts[0]))


def _leaves(observed: Observed) -> tuple[str, list[Leaf]]:
    if found := leaf_kinds.pictures(observed):
        return "pictures", found[:1]
    if found := leaf_kinds.tokens(observed):
        return "tokens", found[:1]
    columns = [leaf for leaf in observed.inputs if leaf.numeric and None not in leaf.shape]
    columns = [leaf for leaf in columns if leaf.path[:1] != (2,)]  # the samples' weights
    narrow = sum(int(np.prod(leaf.shape)) for leaf in columns) <= _WIDEST_TABLE  # type: ignore[arg-type, misc]
    return "table", columns if narrow else []


def _different(observed: Observed, leaves: list[Leaf], most: int) -> np.ndarray:
    """Kept samples in random order. A copy would be its own nearest neighbour."""
    first = observed.recording.epochs[0]
    hashes = first.of([leaf.path for leaf in leaves])[first.kept.positions]
    if observed.identity.is_exact:  # augmented copies
        once = np.unique(observed.identity.of(first)[first.kept.positions], return_index=True)[1]
        hashes = np.where(np.isin(np.arange(len(hashes)), once), hashes, hashes[once[0]])
    different = np.unique(hashes, return_index=True)[1]
    return np.random.default_rng(0).permutation(different)[:most]


def of_both(a: Observed, b: Observed, most: int) -> list[tuple[np.ndarray, np.ndarray]] | None:
    """For each split, the indices of some kept samples and their vectors."""
    kind, leaves = _leaves(a)
    if not leaves or not all(leaf.path in b.recording.epochs[0].columns for leaf in leaves):
        return None
    chosen = [_different(each, leaves, most) for each in (a, b)]
    ours, theirs = (_raw(each, leaves, rows, kind) for each, rows in zip((a, b), chosen))
    if ours is None or theirs is None or ours.shape[1] != theirs.shape[1]:
        return None
    ours, theirs = (np.nan_to_num(each, posinf=0, neginf=0) for each in (ours, theirs))
    if kind == "tokens":  # rare words say more, and a long text is no closer to everything
        rarity = np.log(len(ours) / (1 + ours.sum(0)))
        both = [each * rarity for each in (ours, theirs)]
        both = [each / (np.linalg.norm(each, axis=1, keepdims=True) + 1e-9) for each in both]
    else:
        spread = ours.std(0) if kind == "table" else ours.std()
        both = [
            (each - ours.mean(0)) / np.where(spread > 0, spread, np.inf) for each in (ours, theirs)
        ]
    return [(rows, np.nan_to_num(each).clip(-10, 10)) for rows, each in zip(chosen, both)]
