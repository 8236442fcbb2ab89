"""Keeps the passes that the patched frameworks report, and tells training from evaluation."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pipeline_checks.core import locations, scope
from pipeline_checks.loaders.adapter import Adapter
from pipeline_checks.loaders.models import ModelFacts
from pipeline_checks.loaders.origin import Trace
from pipeline_checks.loaders.training import EPOCHS, Training
from pipeline_checks.recording.plan import Plan
from pipeline_checks.watching import variables
from pipeline_checks.watching.passes import Pass, Updates

TRAIN, VALIDATION = "train", "validation"
_MOST_SOURCES = 16
_MOST_PASSES = 24  # of one source
_MOST_OTHER_PASSES = 4  # that are not training
_FEW_SAMPLES = 16  # so few may come in the same order by chance, so more passes are kept


@dataclass(eq=False)
class Source:
    """One pipeline, or the like pipelines that a loop builds for each epoch."""

    pipeline: Any
    name: str
    likeness: object
    """Equal for the pipelines that one place in the code builds alike for one optimizer."""
    role: str | None = None
    """Set where a framework says what it is for."""
    model: ModelFacts | None = None
    follows: Source | None = None
    """What was being trained on when this one was first read after training had begun."""
    passes: list[Pass] = field(default_factory=list)


class Watcher:
    """It only listens. The command's subclass also steers the loop, through the last methods."""

    serves_copies = False
    """Whether the loop may be given a copy's batches in place of those of its own pipeline."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sources: list[Source] = []
        self.errors: dict[str, None] = {}
        self.steps = self.gradients = self.optimizers = 0
        self.step_counters: list[Callable[[], int]] = []
        """For optimizers whose steps are compiled, and can only be counted afterwards."""
        self.model: ModelFacts | None = None
        """Set while Lightning or a `Trainer` runs the loop."""
        self.in_keras_fit = False
        self._latest_training: Source | None = None
        self._reading = threading.local()

    def fail(self, error: Exception) -> None:
        self.errors[f"{type(error).__name__}: {error}"] = None

    @contextlib.contextmanager
    def safely(self) -> Iterator[None]:
        """An error of ours is kept for the report, and never reaches the user's training."""
        try:
            with self.lock:
                yield
        except Exception as error:
            self.fail(error)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """What a pipeline reads in order to make its batch is not what the loop takes."""
        before, self._reading.busy = self.is_busy, True
        try:
            yield
        finally:
            self._reading.busy = before

    @property
    def is_busy(self) -> bool:
        return getattr(self._reading, "busy", False) or scope.is_entered()

    def updates(self) -> Updates:
        return Updates(self.steps + sum(count() for count in self.step_counters), self.gradients)

    def declare(self, pipeline: Any, role: str, model: ModelFacts | None) -> Source:
        """The source for what a framework was given in that role."""
        known = (s for s in self.sources if s.pipeline is pipeline and s.role == role)
        if (source := next(known, None)) is None:
            self.sources.append(source := Source(pipeline, "", object(), role, model))
        return source

    def begin(self, adapter: Adapter, source: Source | None = None) -> Pass | None:
        """A new iterator has been made. None if its pass is not going to be recorded."""
        source = source or self._source_for(adapter)
        if source is None:
            return None
        for earlier in source.passes:
            earlier.end(exhausted=False)
        source.passes[:] = [each for each in source.passes if each.steps or each.is_complete]
        if source is not self._latest_training:
            source.follows = source.follows or self._latest_training
        if self._has_enough(source):
            return None
        earlier_leaves = next((p.recording.leaves for p in source.passes if p.recording), {})
        plan = Plan(
            compares_splits=not self.training_passes(source),
            paddings={path: leaf.padding for path, leaf in earlier_leaves.items()},
            loop_has_batches=True,
        )
        source.passes.append(Pass(adapter, plan, self.updates))
        return source.passes[-1]

    def _source_for(self, adapter: Adapter) -> Source | None:
        pipeline, structure = adapter.pipeline, adapter.structure
        known = [source for source in self.sources if source.pipeline is pipeline]
        # TensorFlow runs generators on threads that Python has not started.
        if known or self.in_keras_fit or "Dummy" in threading.current_thread().name:
            return next(iter(known), None)
        places = [(f.f_code, f.f_lineno) for f in locations.users_frames()]
        likeness = places, structure.stages, structure.length, self.optimizers
        for source in self.sources:
            if source.likeness == likeness and self.training_passes(source):
                source.pipeline = pipeline
                return source
        if len(self.sources) >= _MOST_SOURCES:
            peeks = [s for s in self.sources if all(p.steps <= 1 for p in s.passes) and not s.role]
            if not peeks:
                return None
            self.sources.remove(peeks[0])
        source = Source(pipeline, variables.name_of(pipeline), likeness, model=self.model)
        self.sources.append(source)
        return source

    def _has_enough(self, source: Source) -> bool:
        training = self.training_passes(source)
        if training:
            few = training[0].recorder.samples < _FEW_SAMPLES
            return len(source.passes) >= _MOST_PASSES or (len(training) >= EPOCHS and not few)
        if self._latest_training is None or variables.says_training(source.name):
            del source.passes[_MOST_OTHER_PASSES:]  # it may yet be trained on
            return False
        whole = sum(each.is_complete for each in source.passes)
        return whole >= 2 or len(source.passes) >= _MOST_OTHER_PASSES

    def training_passes(self, source: Source) -> list[Pass]:
        if source.role is not None:
            return source.passes if source.role == TRAIN else []
        has_optimizer, found = self.updates().steps > 0, list[Pass]()
        for each in source.passes:
            ran_out = bool(found) and each.is_complete and not each.steps
            if ran_out or each.trains(has_optimizer):
                found.append(each)
        return found

    def add(self, current: Pass, batch: Any, trace: Trace | None) -> None:
        with self.safely():
            if current.recording is not None:
                return
            try:
                current.add(batch, trace)
            except Exception:
                self._drop(current)
                raise
            if current.steps.bit_count() == 1:
                self._note_training(current)

    def _drop(self, failed: Pass) -> None:
        for source in self.sources:
            source.passes[:] = [each for each in source.passes if each is not failed]
        failed.end(exhausted=False)

    def _note_training(self, current: Pass) -> None:
        for source in self.sources:
            if current in source.passes and current in self.training_passes(source):
                self._latest_training = source

    def end(self, current: Pass) -> None:
        """The iterator has no more batches, or has been told to have none."""
        with self.safely():
            current.end(exhausted=True)
            self._note_training(current)

    @property
    def has_seen_training(self) -> bool:
        return self._latest_training is not None

    def should_end(self, current: Pass) -> bool:
        """Asked before each batch: whether the loop is to be told that the pass is over."""
        return False

    def count_update(self, steps: int = 0, gradients: int = 0) -> None:
        self.steps += steps
        self.gradients += gradients

    def intercept(self, call: str, trainings: Callable[[], list[Training]]) -> None:
        """A framework is about to train on these."""

    def after_fit(self, training: Training) -> None:
        """Keras has trained. A pipeline that was recorded is given as its `Source`."""
