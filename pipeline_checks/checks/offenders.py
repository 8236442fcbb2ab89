"""Names the samples that a coverage finding is about, and tells some harmless repeats."""

from __future__ import annotations

import numpy as np

from pipeline_checks.checks.passes import Window
from pipeline_checks.checks.subject import Subject
from pipeline_checks.checks.tally import Offenders, Tally, distinct, tally
from pipeline_checks.display import MAX_OFFENDERS, listing
from pipeline_checks.recording.fingerprint import scramble

_LARGEST_ID = 2**40  # fingerprints this small are whole numbers that stand for themselves


def missing(rows: Offenders, size: int, noun: str = "source row") -> str:
    if not rows.count:
        return ""
    gaps, pattern = set(np.diff(rows.first).tolist()), ""
    if rows.count > 2 and gaps == {1} and rows.count in (len(rows.first), size - rows.first[0]):
        return f"\nMissing: {noun}s {rows.first[0]} to {rows.first[0] + rows.count - 1}."
    if rows.count > 2 and len(gaps) == 1 and gaps != {1}:
        pattern = f", one in every {gaps.pop():,}: look for a slice that ends one short"
    shown = listing(rows.first[:MAX_OFFENDERS], rows.count)
    return f"\nMissing: {noun}{'s' * (rows.count > 1)} {shown}{pattern}."


def missing_numbers(ids: np.ndarray, size: int) -> str:
    """Ids that all lie in `range(size)` say themselves which are missing."""
    if not len(ids) or ids.max() >= size:
        return ""
    absent, rows = np.ones(size, bool), Offenders()
    absent[ids.view(np.int64)] = False
    for start in range(0, size, 2**19):
        rows.add(start + np.flatnonzero(absent[start : start + 2**19]))
    return missing(rows, size, "id")


def _step(window: Window, position: int) -> str:
    place = window.place(position)
    return f"step {place.step:,}" if window.number is None else str(place)


def steps(window: Window, found: Offenders) -> str:
    return listing(dict.fromkeys(_step(window, at) for at in found.first[:100].tolist()))


def repeated(window: Window, found: Offenders, ids: np.ndarray, rows: np.ndarray | None) -> str:
    lines = []
    for position in found.first[:MAX_OFFENDERS].tolist():
        one, step = ids[position], _step(window, position)
        earlier = _step(window, int((ids == one).argmax()))
        if rows is not None:
            name = f"source row {(rows == one).argmax()}"
        else:
            name = f"id {one}" if one < _LARGEST_ID else "a sample"
        lines.append(f"{name} ({f'twice in {step}' if step == earlier else f'{earlier}, {step}'})")
    return listing(lines, found.count)


def batch_signatures(ids: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """One number per batch, the same for the same samples in any order."""
    sizes = sizes[sizes > 0].astype(np.int64)
    return np.add.reduceat(scramble(ids), np.cumsum(sizes) - sizes) if len(sizes) else ids[:0]


def same_batches(window: Window) -> bool:
    """Whether whole batches of several samples come again, as they do not by chance."""
    sizes = np.bincount(window.batches) if window.number else window.run[0].sizes
    signatures = batch_signatures(window.ids, sizes)[sizes[sizes > 0] >= 4]
    repeats = len(signatures) - distinct(signatures)
    return repeats > 0 and distinct(window.ids[: sizes[0]]) >= 0.9 * sizes[0]


def are_views(subject: Subject, window: Window, counts: Tally) -> bool:
    """Contrastive training puts differently augmented views of a sample into one batch."""
    if subject.identity.whole or not window.run[0].columns or counts.copies < 2:
        return False
    per_batch = tally(scramble(window.ids) + window.batches.astype(np.uint64)).distinct
    content = distinct(window.column(lambda epoch: epoch.content))
    return per_batch == counts.distinct < content


def _blank(subject: Subject, window: Window) -> np.ndarray:
    blank = np.ones(len(window), bool)
    wide = [leaf.path for leaf in subject.recording.per_sample if leaf.numeric and not leaf.scalar]
    for path in wide:
        if window.run[0].columns[path].changes is None:
            return ~blank
        blank &= window.column(lambda epoch, path=path: epoch.columns[path].changes) == 1  # type: ignore[misc]
    return blank & bool(wide)


def are_blank(subject: Subject, window: Window, counts: Tally) -> bool:
    return bool(_blank(subject, window)[counts.repeated.first].all())


def blank_tail(subject: Subject, window: Window) -> int:
    """The number of blank samples that end the last batch, if there are none elsewhere."""
    if len(subject.recording.per_sample) > 2:  # a mask or a weight may mark them
        return 0
    blank = _blank(subject, window)
    number = int(blank.sum())
    return number if 1 < number < subject.batch_size and blank[-number:].all() else 0
