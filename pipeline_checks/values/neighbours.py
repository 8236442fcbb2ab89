"""Finds each picture's most like one in another split, in time that grows with their sum."""

from __future__ import annotations

import itertools

import numpy as np

from pipeline_checks.recording.pictures import FREQUENCIES

_TABLES = 5  # each finds a recompressed copy among a million pictures more often than not
_BITS = 20
_SMALLEST_BLOCK = 128
_PAIRS_AT_MOST = 1 << 23  # up to here, all pairs are compared
_AT_ONCE = 1 << 22


def unit_vectors(signatures: np.ndarray) -> np.ndarray:
    vectors = signatures.astype(np.float32)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-9
    return vectors


def remove_what_all_share(known: np.ndarray, asked: np.ndarray) -> None:
    """In place. Every scan of a head has the same outline, which says nothing of whose it is."""
    shared = known.mean(0) * flips().min(0).clip(0)  # the part that no flip changes
    for vectors in (known, asked):
        vectors -= shared
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-9


def flips() -> np.ndarray:
    """The signs by which a signature changes: not at all, left to right, and upside down."""
    rows, columns = np.indices((FREQUENCIES, FREQUENCIES)).reshape(2, -1)
    return np.stack([np.ones(len(rows)), (-1.0) ** columns, (-1.0) ** rows]).astype(np.float32)


def _codes(vectors: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Like vectors lie on the same side of most random planes, so they sort close together."""
    return ((vectors @ planes) > 0).astype(np.float32) @ 2 ** np.arange(_BITS, dtype=np.float32)


def nearest(known: np.ndarray, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `asked`, flipped or not, the most like of `known` that is found, and how like."""
    queries = (asked[None] * flips()[:, None]).reshape(-1, asked.shape[1])
    tables = 1 if len(known) * len(asked) <= _PAIRS_AT_MOST else _TABLES
    block = max(_SMALLEST_BLOCK, _PAIRS_AT_MOST // len(asked) // tables)
    best, likeness = np.zeros(len(queries), np.intp), np.full(len(queries), -1, np.float32)
    rng = np.random.default_rng(0)
    for _ in range(tables):
        planes = rng.normal(size=(asked.shape[1], _BITS)).astype(np.float32)
        order = np.argsort(codes := _codes(known, planes))
        blocks = codes[order[block::block]].searchsorted(_codes(queries, planes), "right")
        by_block = np.argsort(blocks, kind="stable")
        bounds = blocks[by_block].searchsorted(np.arange(-(-len(known) // block) + 1))
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            members, step = order[number * block :][:block], _AT_ONCE // block + 1
            for part in (by_block[at : min(at + step, stop)] for at in range(start, stop, step)):
                scores = queries[part] @ known[members].T
                top = scores.argmax(1)
                score = scores[np.arange(len(part)), top]
                better = score > likeness[part]
                best[part[better]], likeness[part[better]] = members[top[better]], score[better]
    flip = likeness.reshape(-1, len(asked)).argmax(0) * len(asked) + np.arange(len(asked))
    return best[flip], likeness[flip]


def most_like(known: np.ndarray, asked: np.ndarray, number: int) -> np.ndarray:
    """For each of `asked`, exactly how like its nearest few of `known` are, in falling order."""
    found = []
    for part in np.array_split(asked, -(-len(asked) * len(known) // _AT_ONCE)):
        scores = np.maximum.reduce([(part * signs) @ known.T for signs in flips()])
        found.append(-np.sort(np.partition(-scores, number - 1, axis=1)[:, :number], axis=1))
    return np.concatenate(found)
