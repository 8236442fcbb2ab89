"""Whether epochs came at all, with the right number and size of batches, on the right device."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from pipeline_checks.checks.subject import Results, Subject, blamed, suspect_for
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Finding
from pipeline_checks.recording.data import Place


def reading(subject: Subject) -> Results:
    """What ended the reading, pinned on a stage where one fits."""
    if fault := subject.recording.fault:
        structure = subject.structure
        shapes = fault.code == "pipeline-error" and "different shapes" in fault.message
        suspect = suspect_for(structure, fault.code + "/shape" * shapes)
        if suspect and shapes and suspect.proof:
            fault = dataclasses.replace(fault, code="bad-shape")
        yield blamed(fault, structure, suspect)


def batch_count(subject: Subject, wanted: int) -> Results:
    claimed = subject.structure.length
    for number, epoch in enumerate(subject.recording.epochs, 1):
        if epoch.steps != wanted:
            few = epoch.steps < wanted
            sizes = listing(f"{size:,}" for size in np.unique(epoch.sizes)[::-1])
            claim = f"; len() says {claimed:,}" if claimed not in (None, epoch.steps) else ""
            yield subject.finding(
                "missing-samples" if few else "extra-samples",
                f"epoch {number} has {count(epoch.steps, 'batch')}, not {wanted:,} "
                f"({count(epoch.samples, 'sample')} in batches of {sizes}{claim}).",
                "check the batch size, and whether the last, partial batch is kept.",
                *(["missing-samples/tail"] * (epoch.steps == wanted - 1)),
                *(
                    ["missing-samples/count", "missing-samples"]
                    if few
                    else ["duplicate-samples/copies"]
                ),
                epoch=number,
                step=min(epoch.steps, wanted) + 1,
            )
            return


def batch_size(subject: Subject, wanted: int, allow_partial_last: bool) -> Results:
    recording = subject.recording
    for number, epoch in enumerate(recording.epochs, 1):
        wrong = np.flatnonzero(epoch.sizes != wanted)
        short = (epoch.sizes[wrong] < wanted) & (epoch.sizes[wrong] > 0)
        if allow_partial_last and short.all():
            # In a repeated stream each pass has its own last batch, at equal distances.
            stream = recording.steps_per_epoch is not None or subject.structure.passes > 1
            gaps = set(np.diff(wrong).tolist())
            regular = len(gaps) <= 1 and 1 not in gaps and len(set(epoch.sizes[wrong].tolist())) < 2
            if wrong.tolist() == [epoch.steps - 1] or (stream and regular):
                continue
        if len(wrong):
            steps = (f"step {at + 1:,} has {epoch.sizes[at]:,}" for at in wrong[:10])
            yield subject.finding(
                "bad-shape",
                f"in epoch {number}, {len(wrong):,} of {count(epoch.steps, 'batch')} do not have "
                f"{count(wanted, 'sample')}: {listing(steps, len(wrong))}.",
                "cut batches by their size (np.array_split takes their number), and drop the "
                "remainder if every batch must be full.",
                epoch=number,
                step=int(wrong[0]) + 1,
            )
            return


def parse_devices(device: object) -> list[tuple[str, str | None]]:
    """The kind and, if given, the index of each replica's device."""
    parsed = []
    for each in device if isinstance(device, list | tuple) else [device]:
        name = str(getattr(each, "name", each)).lower()
        if not (
            found := re.fullmatch(r"(?:.*[/:])?(cpu|gpu|cuda|mps|tpu|xla|meta)(?::(\d+))?", name)
        ):
            raise ValueError(
                f"device is {each!r}; pass a name such as 'cpu', 'gpu:1', '/CPU:1' or 'cuda:0', "
                "or a list of them for replicas."
            )
        parsed.append((re.sub("cuda|mps", "gpu", found[1]), found[2]))
    if not parsed:
        raise ValueError("device is empty; pass one device name for each replica.")
    return parsed


def placement(
    subject: Subject, wanted: Sequence[tuple[str, str | None]], replicas: bool
) -> Results:
    def fits(devices: str) -> bool:
        found = parse_devices(devices.split(","))
        goals = wanted if replicas else [*wanted] * len(found)
        return len(found) == len(goals) and all(
            kind == goal[0] and goal[1] in (None, index)
            for (kind, index), goal in zip(found, goals)
        )

    leaves = subject.recording.leaves.values()
    placed = [(leaf.name, *seen) for leaf in leaves for seen in leaf.devices.items()]
    # Strings and Python numbers are on the host, and nobody expects them elsewhere.
    placed = placed or [("the batch, which holds no array,", "cpu:0", Place(1, 1))]
    if wrong := [each for each in placed if not fits(each[1])]:
        goal = ",".join(kind if index is None else f"{kind}:{index}" for kind, index in wanted)
        first = min(place for *_, place in wrong)
        offenders = listing(f"{name} is on {device} at {place}" for name, device, place in wrong)
        yield subject.finding(
            "wrong-device",
            f"not everything is on {goal}: {offenders}.",
            "move the batches to the device as the pipeline's last stage.",
            epoch=first.epoch,
            step=first.step,
        )


def same_length(shards: Sequence[Subject]) -> Results:
    for number, epochs in enumerate(zip(*(shard.recording.epochs for shard in shards)), 1):
        steps = [epoch.steps for epoch in epochs]
        if len(set(steps)) > 1:
            yield Finding(
                "uneven-shards",
                f"in epoch {number} the ranks take {listing(f'{n:,}' for n in steps)} steps.",
                "shard by sample instead of by file, or give every rank the same number of steps.",
                f"Rank {steps.index(min(steps))} stops first, and the others then wait for it at "
                "the next reduction.",
                epoch=number,
                step=min(steps) + 1,
            )
            return
