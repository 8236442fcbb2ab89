"""Samples that are overlapping windows of one series."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks.tally import among
from pipeline_checks.loaders.fingerprint import Rows, combine, fingerprints

_RUN_VALUES = 8  # so many measurements in a row do not agree by chance
_RUN_TOKENS = 24  # about a sentence
_MOST_VALUES = 1 << 19
_OVERLAPPING = 0.2


def stretches(rows: Rows) -> np.ndarray | None:
    """For each window and time step, a fingerprint of the few steps from there on.

    A stretch that hardly varies, such as silence or padding, gets 0. None if these are no windows.
    """
    if not isinstance(rows, np.ndarray) or rows.ndim not in (2, 3) or not len(rows):
        return None
    is_text = rows.ndim == 2 and rows.dtype.kind == "i"
    if not is_text and rows.dtype.kind != "f":
        return None
    rows = rows[: max(_MOST_VALUES // max(rows[:1].size, 1), 1)]
    samples, steps = rows.shape[:2]
    run = _RUN_TOKENS if is_text else max(3, -(-_RUN_VALUES // rows[0, 0].size))
    if steps <= run:
        return None
    each = fingerprints(rows.reshape(samples * steps, *rows.shape[2:])).reshape(samples, steps)
    shifted = [each[:, start : steps - run + 1 + start] for start in range(run)]
    ordered = np.sort(shifted, axis=0)
    varied = (ordered[1:] != ordered[:-1]).sum(0) >= (0.4 if is_text else 0.75) * (run - 1)
    hashes = combine(part.flatten() for part in shifted).reshape(varied.shape)
    return np.where(varied, hashes, 0)


def overlap_each_other(rows: Rows) -> bool:
    """Whether many windows begin with what another has further on."""
    found = stretches(rows)
    if found is None:
        return False
    starts = found[:, 0]
    return bool((among(starts, found[:, 1:].ravel()) & (starts != 0)).mean() > _OVERLAPPING)
