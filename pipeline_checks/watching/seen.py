"""Turns what a watcher has kept into pairs of training and validation data for the audit."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline_checks.loaders.training import Training
from pipeline_checks.recording.recording import Recording
from pipeline_checks.watching import variables
from pipeline_checks.watching.passes import Pass, joined
from pipeline_checks.watching.watcher import Source, Watcher

_MOST_EVALUATIONS = 4  # a Trainer makes a new loader for each


@dataclass(frozen=True)
class Seen:
    training: Training
    description: str = ""
    """Which loaders were taken for what, in a hand-written loop."""
    is_held_out: bool = True
    """False if the second loader may be meant for measuring the model on its training data."""


def _ended(passes: list[Pass]) -> list[Pass]:
    for each in passes:
        each.end(exhausted=False)
    return passes


def _evaluation(source: Source) -> Recording | None:
    """A sanity check or a peek before training is no evaluation, if there is a whole one too."""
    passes = [each for each in _ended(source.passes) if each.steps]
    whole = [each for each in passes if each.is_complete]
    return joined(whole or passes[-1:]) if passes else None


def of_fit(training: Training) -> Training | None:
    """With recordings for its sources. None if `fit` has read nothing."""

    def recording(side: Any, steps: int | None) -> Any:
        if not isinstance(side, Source):
            return side
        passes = [each for each in side.passes if each.steps]
        longest = max((each.steps for each in passes), default=0)
        for each in _ended(passes):
            # With no limit, fit reads each pass to its end, which a tap is not told of.
            if each.recording and not steps and each.steps == longest:
                each.recording.epochs[0].complete = True
        return joined(passes) if passes else None

    pipeline = recording(training.pipeline, training.steps_per_epoch)
    validation = recording(training.validation, training.validation_steps)
    if isinstance(pipeline, Recording):
        training = dataclasses.replace(training, steps_per_epoch=None)
    if isinstance(validation, Recording):
        training = dataclasses.replace(training, validation_steps=None)
        if not validation.epochs[0].complete:  # prefetching makes the passes' lengths differ
            validation = dataclasses.replace(validation, epochs=validation.epochs[:1])
    both = dataclasses.replace(training, pipeline=pipeline, validation=validation)
    return None if pipeline is None else both


def trained_on(watcher: Watcher) -> dict[Source, list[Pass]]:
    """Where no gradient shows, as with JAX, it is the first loader that is read through twice."""
    sources = [source for source in watcher.sources if source.role is None]
    found = {s: passes for s in sources if (passes := watcher.training_passes(s))}
    if found or any(watcher.updates()):
        return found
    for source in sources:
        whole = [each for each in source.passes if each.is_complete and each.steps > 1]
        if len(whole) > 1 and not variables.says_held_out(source.name):
            return {source: whole}
    return {}


def _evaluated_after(watcher: Watcher, trained: list[Source], source: Source) -> list[Source]:
    """Reading before training, or of data that is called training data, has other purposes."""

    def belongs(other: Source) -> bool:
        if other.role or other in trained or variables.says_training(other.name):
            return False
        if variables.says_held_out(other.name):
            return (other.follows or trained[0]) is source
        return other.follows is source and any(each.is_complete for each in other.passes)

    return list(filter(belongs, watcher.sources))[:_MOST_EVALUATIONS]


def of_loops(watcher: Watcher) -> Iterator[Seen]:
    trained = trained_on(watcher)
    for source, passes in trained.items():
        training = Training(joined(_ended(passes)), model=source.model)
        text = f"{source.name or 'a loader'} for training"
        others = _evaluated_after(watcher, list(trained), source)
        for other in others:
            validation = other.pipeline if watcher.serves_copies else _evaluation(other)
            yield Seen(
                dataclasses.replace(training, validation=validation),
                f"{text} and {other.name or 'another loader'} for evaluation",
                variables.says_held_out(other.name) or other.model is not None,
            )
        if not others:
            yield Seen(training, text)
