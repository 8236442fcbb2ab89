"""Whether epochs came at all, and with the right number and size of batches."""

from __future__ import annotations

import dataclasses

import numpy as np

from pipeline_checks.checks.observed import Observed, Results, blamed, suspect_for
from pipeline_checks.core.display import count, listing
from pipeline_checks.core.faults import Symptom


def reading(observed: Observed) -> Results:
    """What ended the reading, pinned on a stage where one fits."""
    if fault := observed.recording.fault:
        structure = observed.structure
        shapes = fault.symptom == Symptom.UNEQUAL_SHAPES
        suspect = suspect_for(structure, Symptom.UNEQUAL_SHAPES if shapes else fault.code)
        if suspect and shapes and suspect.proof:
            fault = dataclasses.replace(fault, code="bad-shape")
        yield blamed(fault, structure, suspect)


def batch_count(observed: Observed, wanted: int) -> Results:
    claimed = observed.structure.length
    for number, epoch in enumerate(observed.recording.epochs, 1):
        is_cut = observed.recording.cut and epoch is observed.recording.epochs[-1]
        if epoch.steps > wanted or (epoch.steps < wanted and not is_cut):
            few = epoch.steps < wanted
            sizes = listing(f"{size:,}" for size in np.unique(epoch.sizes)[::-1])
            claim = f"; len() says {claimed:,}" if claimed not in (None, epoch.steps) else ""
            topics = (
                [Symptom.TOO_FEW_ELEMENTS, "missing-samples"] if few else [Symptom.WHOLE_COPIES]
            )
            if epoch.steps == wanted - 1:
                topics.insert(0, Symptom.LOST_TAIL)
            yield observed.finding(
                "missing-samples" if few else "extra-samples",
                f"epoch {number} has {count(epoch.steps, 'batch')}, not {wanted:,} "
                f"({count(epoch.samples, 'sample')} in batches of {sizes}{claim}).",
                "check the batch size, and whether the last, partial batch is kept.",
                *topics,
                epoch=number,
                step=min(epoch.steps, wanted) + 1,
            )
            return


def batch_size(observed: Observed, wanted: int, allow_partial_last: bool) -> Results:
    recording = observed.recording
    for number, epoch in enumerate(recording.epochs, 1):
        wrong = np.flatnonzero(epoch.sizes != wanted)
        short = (epoch.sizes[wrong] < wanted) & (epoch.sizes[wrong] > 0)
        if allow_partial_last and short.all():
            # In a repeated stream each pass has its own last batch, at equal distances.
            stream = recording.steps_per_epoch is not None or observed.structure.passes > 1
            gaps = set(np.diff(wrong).tolist())
            regular = len(gaps) <= 1 and 1 not in gaps and len(set(epoch.sizes[wrong].tolist())) < 2
            if wrong.tolist() == [epoch.steps - 1] or (stream and regular):
                continue
        if len(wrong):
            steps = (f"step {at + 1:,} has {epoch.sizes[at]:,}" for at in wrong[:10])
            yield observed.finding(
                "bad-shape",
                f"in epoch {number}, {len(wrong):,} of {count(epoch.steps, 'batch')} do not have "
                f"{count(wanted, 'sample')}: {listing(steps, len(wrong))}.",
                "cut batches by their size (np.array_split takes their number), and drop the "
                "remainder if every batch must be full.",
                epoch=number,
                step=int(wrong[0]) + 1,
            )
            return
