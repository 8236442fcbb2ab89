"""The result of `profile`, and what each framework's profiler needs to make one."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline_checks.core.display import Table, count, duration
from pipeline_checks.timing.tables import Measurement, Summary

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 9
_LEAST_SECONDS = 2  # a tiny budget is stretched to this for the fewest rounds


def times(runs: Sequence[Callable[[], float]], max_seconds: float) -> list[tuple[float, ...]]:
    """Each run's times over interleaved rounds."""
    rounds: list[list[float]] = []
    start = time.perf_counter()
    while len(rounds) < _MOST_ROUNDS:
        rounds.append([run() for run in runs])
        limit = max(max_seconds, _LEAST_SECONDS if len(rounds) < _FEWEST_ROUNDS else 0)
        if (time.perf_counter() - start) * (1 + 1 / len(rounds)) > limit:
            break
    return list(zip(*rounds))


def best_times(runs: Sequence[Callable[[], float]], max_seconds: float) -> list[float]:
    """The shortest, since other load only ever adds time."""
    return list(map(min, times(runs, max_seconds)))


@dataclass(frozen=True)
class Stage:
    label: str
    seconds: float
    """What the stage adds to a pass. Work that overlaps other work adds nothing."""
    where: str = ""
    """The file and line of its function, if it has one."""
    cached: bool = False
    """A later cache holds its output, so only the first pass pays for it."""


@dataclass(frozen=True, repr=False)
class Profile(Measurement):
    """What each stage costs in one pass, which costs most, and what to try.

    >>> import tensorflow as tf
    >>> profile = pc.profile(tf.data.Dataset.range(200).batch(10))
    >>> profile.batches, profile.bottleneck in profile.stages
    (20, True)
    """

    stages: tuple[Stage, ...]
    batches: int
    loop_seconds: float
    """What handing the batches to a Python loop adds."""
    suggestions: Mapping[str, str]
    """Advice by its code, with the gain that it had when it was tried. The largest is first."""
    notes: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        """A pass once caches are warm."""
        return self.loop_seconds + sum(stage.seconds for stage in self.stages if not stage.cached)

    @property
    def bottleneck(self) -> Stage:
        """The costliest of the stages that run in every pass."""
        return max(self.stages, key=lambda stage: (not stage.cached, stage.seconds))

    def _facts(self) -> dict[str, Any]:
        return {
            "kind": "profile",
            "stages": [dataclasses.asdict(stage) for stage in self.stages],
            "bottleneck": self.stages.index(self.bottleneck),
            "seconds": self.seconds,
            "loop_seconds": self.loop_seconds,
            "suggestions": dict(self.suggestions),
        }

    def _summary(self) -> Summary:
        loop = [Stage("(handing batches to Python)", self.loop_seconds)] * (self.loop_seconds > 0)
        rows = [
            [
                stage.label,
                duration(stage.seconds),
                "first pass only" if stage.cached else f"{stage.seconds / self.seconds:.0%}",
            ]
            for stage in (*self.stages, *loop)
        ]
        worst = self.bottleneck
        notes = [
            f"Bottleneck: {worst.label}{f' at {worst.where}' if worst.where else ''}",
            *(f"Try ({code}): {advice}" for code, advice in self.suggestions.items()),
            *self.notes,
        ]
        title = f"a pass of {count(self.batches, 'batch')} takes {duration(self.seconds)}"
        return Summary(title, Table(["stage", "time", "share"], rows), notes)
