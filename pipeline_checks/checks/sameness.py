"""Whether what should repeat does: the passes of an evaluation, and two builds of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline_checks.checks import chance
from pipeline_checks.checks.subject import MoreEpochs, Results, Subject
from pipeline_checks.checks.tally import among, signature
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Unchecked
from pipeline_checks.recording.data import Epoch, Place, Recording, step_of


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
    return False, f"{new:,} of {count(b.samples, 'sample')} are different" + (
        f" in {listing(changed)}" if changed else ", their fields being paired otherwise"
    )


def stable_order(subject: Subject) -> Results:
    recording = subject.recording
    epochs = recording.epochs[: -1 if recording.cut else None]
    if len(epochs) < 2:
        yield Unchecked("unstable-eval", "no two whole passes were read.", "more epochs=")
        return
    for number, epoch in enumerate(epochs[1:], 2):
        if step := _first_difference(epochs[0], epoch):
            order_only, how = _how_they_differ(recording, epochs[0], epoch)
            if order_only and subject.validating:
                continue
            yield subject.finding(
                "unstable-eval",
                f"passes 1 and {number} differ from step {step:,} on: {how}.",
                "do not shuffle evaluation data; predictions no longer line up with its labels."
                if order_only
                else "choose the evaluation samples once, and give them no random transform.",
                *["unstable-eval/content"] * (not order_only),
                "unstable-eval",
                epoch=number,
                step=step,
            )
            return
    if (
        not subject.validating
        and 0 < chance.log_orders(epochs[0].ids) * (len(epochs) - 1) < chance.CONVINCING
    ):
        yield MoreEpochs("unstable-eval", "so few samples may keep their order by chance.")


def same_runs(runs: Sequence[Subject]) -> Results:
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
                *["irreproducible/content"] * (not order_only),
                "irreproducible",
                epoch=number,
                step=step,
            )
            return
