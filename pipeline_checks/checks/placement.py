"""Whether the batches are on the right device."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pipeline_checks.checks.observed import Observed, Results
from pipeline_checks.core.display import listing
from pipeline_checks.recording.epochs import Place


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
    observed: Observed, wanted: Sequence[tuple[str, str | None]], replicas: bool
) -> Results:
    def fits(devices: str) -> bool:
        found = parse_devices(devices.split(","))
        goals = wanted if replicas else [*wanted] * len(found)
        return len(found) == len(goals) and all(
            kind == goal[0] and goal[1] in (None, index)
            for (kind, index), goal in zip(found, goals)
        )

    leaves = observed.recording.leaves.values()
    placed = [(leaf.name, *seen) for leaf in leaves for seen in leaf.devices.items()]
    # Strings and Python numbers are on the host, and nobody expects them elsewhere.
    placed = placed or [("the batch, which holds no array,", "cpu:0", Place(1, 1))]
    if wrong := [each for each in placed if not fits(each[1])]:
        goal = ",".join(kind if index is None else f"{kind}:{index}" for kind, index in wanted)
        first = min(place for *_, place in wrong)
        offenders = listing(f"{name} is on {device} at {place}" for name, device, place in wrong)
        yield observed.finding(
            "wrong-device",
            f"not everything is on {goal}: {offenders}.",
            "move the batches to the device as the pipeline's last stage.",
            epoch=first.epoch,
            step=first.step,
        )
