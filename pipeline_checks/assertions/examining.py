"""What every assertion and the audit do: read a pipeline until its checks are decided."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict, Unpack

from pipeline_checks.checks import length
from pipeline_checks.checks.subject import MoreEpochs, Subject
from pipeline_checks.findings import Finding, PipelineAssertionError, Unchecked, public
from pipeline_checks.loaders import is_factory, loader_for
from pipeline_checks.loaders.base import Origin
from pipeline_checks.recording import Plan, Recording, read
from pipeline_checks.recording.reader import given_up
from pipeline_checks.recording.source import Source
from pipeline_checks.report import examined

Result = Finding | Unchecked
Check = Callable[[Subject], Iterable[Result]]
_MOST_EPOCHS = 12
_MOST_TINY_EPOCHS = 200
_TINY_SAMPLES = 5000


class Reading(TypedDict, total=False):
    """The keyword arguments of everything that reads a pipeline."""

    epochs: int
    steps_per_epoch: int | None
    key: Callable[[Any], Any] | None
    loop: str | None
    batched: bool | None
    timeout: float


def plan_for(
    pipeline: Any, reading: Reading, epochs: int, *, needs_several: bool = False, **more: Any
) -> Plan:
    """`epochs` is the default. A generator object has only one, unless the check needs several."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        raise TypeError(
            f"There is no argument {unknown[0]!r} here; the options for reading are "
            f"{', '.join(Reading.__annotations__)}."
        )
    if isinstance(pipeline, Recording):
        _fits_recording(pipeline, reading)
        epochs = len(pipeline.epochs)
    elif not is_factory(pipeline):
        stream = (reading.get("loop") or loader_for(pipeline).loop) == "stream"
        epochs = 1 if stream and not (needs_several or reading.get("steps_per_epoch")) else epochs
    return Plan(**{"epochs": epochs, **reading, **more})


def _fits_recording(recording: Recording, reading: Reading) -> None:
    epochs, steps = reading.get("epochs"), reading.get("steps_per_epoch")
    differs = {
        "epochs": isinstance(epochs, int) and epochs > len(recording.epochs),
        "steps_per_epoch": steps not in (None, recording.steps_per_epoch),
        "key": reading.get("key") is not None and not recording.keyed,
        "loop": reading.get("loop") not in (None, recording.loop),
        "batched": reading.get("batched") not in (None, recording.batched),
    }
    for name in filter(differs.get, differs):
        raise ValueError(f"The recording was not made with this {name}; pass {name}= to pc.record.")


def source_of(source: Any) -> Source | None:
    return None if source is None else Source(source)


def examine(pipeline: Any, plan: Plan, check: Check, **facts: Any) -> tuple[Subject, list[Result]]:
    """Where so few samples may agree by chance, more epochs are read than were planned."""
    judged: list[tuple[Recording, Subject, list[Result]]] = []

    def judge(recording: Recording, origin: Origin | None) -> list[Result]:
        subject = Subject(recording, key=plan.key, origin=origin, **facts)
        if subject.strict and recording.cut:
            subject.recording = dataclasses.replace(recording, fault=given_up(recording))
        results = list(length.reading(subject)) or list(check(subject))
        judged[:] = [(recording, subject, results)]
        return results

    def more(recording: Recording, origin: Origin | None) -> bool:
        results = judge(recording, origin)
        failed = facts.get("strict") and any(isinstance(result, Finding) for result in results)
        tiny = sum(epoch.samples for epoch in recording.epochs) < _TINY_SAMPLES
        return (
            len(recording.epochs) < (_MOST_TINY_EPOCHS if tiny else _MOST_EPOCHS)
            and any(isinstance(result, MoreEpochs) for result in results)
            and not failed
        )

    if isinstance(pipeline, Recording):
        judge(dataclasses.replace(pipeline, epochs=pipeline.epochs[: plan.epochs]), None)
    else:
        recording, origin = read(pipeline, plan, more)
        if not judged or judged[0][0] is not recording:
            judge(recording, origin)
    return judged[0][1:]


def nothing(_: Subject) -> Iterator[Result]:
    return iter(())


def conclude(results: Iterable[Result], *subjects: tuple[str, Subject]) -> None:
    """An assertion fails on any finding, and on any question that stays open."""
    results = list(results)
    findings = [result for result in results if isinstance(result, Finding)] or [
        Finding(
            "undecided",
            f"{result.code} cannot be ruled out: {result.reason}",
            f"pass {result.needs}.",
        )
        for result in results[:1]
        if isinstance(result, Unchecked)
    ]
    if subjects:
        examined.publish(subjects)
    if findings:
        raise PipelineAssertionError(findings)


def require(pipeline: Any, plan: Plan, check: Check, *, strict: bool = True, **facts: Any) -> None:
    subject, results = examine(pipeline, plan, check, strict=strict, **facts)
    conclude(results, ("pipeline", subject))


def read_whole(pipeline: Any, plan: Plan, **facts: Any) -> Subject:
    """For checks of several pipelines: one of them, or the failure to read it."""
    subject, results = examine(pipeline, plan, nothing, strict=True, **facts)
    conclude(results)
    return subject


@public
def record(pipeline: Any, **reading: Unpack[Reading]) -> Recording:
    """Read `pipeline` once, for 3 epochs by default, so that several assertions can share it.

    An epoch that falls short of `steps_per_epoch` is recorded, and fails the assertions. Any
    other fault in reading fails here.
    """
    plan = plan_for(pipeline, reading, 3, detail="ranges")
    subject, results = examine(pipeline, plan, nothing, strict=True)
    fault = subject.recording.fault
    if not (fault and fault.code == "runs-out" and subject.recording.steps_per_epoch):
        conclude(results)
    return subject.recording


def like(plan: Plan, other: Subject) -> Plan:
    """`plan`, taking for padding what `other` did, so that the two can be compared."""
    leaves = other.recording.leaves
    return dataclasses.replace(plan, paddings={path: leaves[path].padding for path in leaves})
