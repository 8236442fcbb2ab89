"""Whether what should repeat does: the passes of an evaluation, and two builds of a pipeline."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from pipeline_checks.checks import chance, windows
from pipeline_checks.checks.observed import MoreEpochs, Observed, Results, Role, suspect_for
from pipeline_checks.checks.tally import among, signature
from pipeline_checks.core.display import count, listing
from pipeline_checks.core.faults import Symptom
from pipeline_checks.core.findings import Finding, Unchecked
from pipeline_checks.recording.epochs import Epoch, Leaf, Place, step_of
from pipeline_checks.recording.recording import Recording

_MOST_MASK_VALUES = 8


def _first_difference(a: Epoch, b: Epoch) -> int | None:
    """The first step at which two epochs differ in a sample or in a batch's size."""
    steps = []
    for ours, theirs in ((a.content, b.content), (a.ids, b.ids)):
        if len(differing := np.flatnonzero(ours[: len(theirs)] != theirs[: len(ours)])):
            steps.append(step_of(a.sizes, int(differing[0])))
    if not np.array_equal(a.sizes, b.sizes):
        shared = min(a.steps, b.steps)
        steps.append(int(np.r_[a.sizes[:shared] != b.sizes[:shared], True].argmax()) + 1)
    return min(steps, default=None)


def _how_they_differ(recording: Recording, a: Epoch, b: Epoch) -> tuple[bool, str]:
    """Whether only the order differs, and that in words."""
    if a.samples != b.samples:
        return False, f"they have {a.samples:,} and {b.samples:,} samples"
    if signature(a.content) == signature(b.content):
        return True, "the same samples come in another order"
    changed = [
        leaf.name
        for leaf in recording.per_sample
        if leaf.path in b.columns and signature(a.of([leaf.path])) != signature(b.of([leaf.path]))
    ]
    new = int((~among(b.content, a.content)).sum())
    how = f" in {listing(changed)}" if changed else ", their fields being paired otherwise"
    return False, f"{new:,} of {count(b.samples, 'sample')} are different{how if b.columns else ''}"


def stable_order(observed: Observed) -> Results:
    recording = observed.recording
    epochs = recording.epochs[: -1 if recording.cut else None]
    if len(epochs) < 2:
        needs = "more max_seconds=" if recording.cut else "more epochs="
        yield Unchecked("unstable-eval", "no two whole passes were read.", needs)
        return
    needs_order = observed.role != Role.VALIDATION
    for number, epoch in enumerate(epochs[1:], 2):
        if step := _first_difference(epochs[0], epoch):
            order_only, how = _how_they_differ(recording, epochs[0], epoch)
            message = f"passes 1 and {number} differ from step {step:,} on: {how}."
            if not order_only:
                found = _changing_content(observed, epochs[0], epoch, message)
                yield dataclasses.replace(found, epoch=number, step=step)
                return
            if needs_order:
                fix = (
                    "do not shuffle evaluation data; predictions no longer line up with its labels."
                )
                yield observed.finding("unstable-eval", message, fix, epoch=number, step=step)
                return
    if needs_order and 0 < chance.log_orders(epochs[0].ids) * (len(epochs) - 1) < chance.CONVINCING:
        yield MoreEpochs("unstable-eval", "so few samples may keep their order by chance.")


def _changing_content(observed: Observed, a: Epoch, b: Epoch, message: str) -> Finding:
    code = "unstable-eval"
    other_samples = observed.identity.is_exact and signature(observed.identity.of(a)) != signature(
        observed.identity.of(b)
    )
    cut_from_shuffle = suspect_for(observed.structure, "leakage", "shard-overlap")
    on_purpose = not (other_samples or (cut_from_shuffle and cut_from_shuffle.shared))
    if on_purpose and a.samples == b.samples and (task := _random_task(observed, a, b)):
        cause = f"This looks like {task}. The metric then varies from one evaluation to the next."
        fix = "seed the draws from each sample's index, or draw the evaluation data once."
        return Finding(code, message, fix, cause, is_warning=True)
    return observed.finding(code, message, "", Symptom.CHANGING_EVAL_CONTENT, code)


def _random_task(observed: Observed, a: Epoch, b: Epoch) -> str | None:
    """The design in which evaluation is random on purpose that these batches fit, if one."""
    leaves = [leaf for leaf in observed.recording.per_sample if leaf.numeric and not leaf.scalar]
    changed = [
        leaf for leaf in leaves if signature(a.of([leaf.path])) != signature(b.of([leaf.path]))
    ]
    tokens = [leaf for leaf in changed if len(leaf.shape) == 1 and not leaf.real]
    if len(tokens) == len(changed) > 1:
        return "masked tokens or random windows of a text"
    for leaf in changed:
        views = [
            other
            for other in leaves
            if (other.shape, other.dtype) == (leaf.shape, leaf.dtype) and not _is_mask(a, other)
        ]
        if len(views) > 1 or (len(leaf.shape) == 4 and leaf.shape[0] == 2):
            return "several views of each sample"
        if leaf.path in a.kept.values and windows.overlap_each_other(a.kept.values[leaf.path]):
            return "random windows of a series"
    return None


def _is_mask(epoch: Epoch, leaf: Leaf) -> bool:
    rows = epoch.kept.values.get(leaf.path, [])
    return all(len(np.unique(row)) <= _MOST_MASK_VALUES for row in rows[:8])


def _same_ids_and_samples(runs: Sequence[Observed]) -> Results:
    """Each build reads as large a sample as its time allows, so only equal ones are compared."""
    a, b = (run.recording for run in runs)
    if a.shortcut and b.shortcut and (found := list(same_runs([run.all_ids for run in runs]))):
        yield from found
    elif a.shortcut and b.shortcut and a.epochs[0].samples == b.epochs[0].samples:
        plain = (dataclasses.replace(run.recording, shortcut=None) for run in runs)
        yield from same_runs([dataclasses.replace(x, recording=y) for x, y in zip(runs, plain)])
    else:
        reason = "the values of the two builds could not be compared in time."
        yield Unchecked("irreproducible", reason, "more max_seconds=")


def same_runs(runs: Sequence[Observed]) -> Results:
    if any(run.recording.shortcut for run in runs):
        yield from _same_ids_and_samples(runs)
        return
    first, second = (run.recording for run in runs)
    for number, (a, b) in enumerate(zip(first.epochs, second.epochs), 1):
        if first.cut or second.cut:
            yield Unchecked(
                "irreproducible", "the builds were not read to the end.", "more max_seconds="
            )
            return
        if step := _first_difference(a, b):
            order_only, how = _how_they_differ(first, a, b)
            yield runs[0].finding(
                "irreproducible",
                f"two builds differ from {Place(number, step)} on: {how}.",
                "seed every shuffle and split."
                if order_only
                else "seed every split and transform; where threads or workers share a generator, "
                "seed each sample's draw from its index and the epoch.",
                *([] if order_only else [Symptom.IRREPRODUCIBLE_CONTENT]),
                "irreproducible",
                epoch=number,
                step=step,
            )
            return
