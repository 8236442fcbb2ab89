"""The loops that are timed. They read as a training loop does, on the caller's thread."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic, perf_counter
from typing import Any

from pipeline_checks.loaders.adapter import Adapter
from pipeline_checks.loaders.devices import Destination
from pipeline_checks.reading.deadline import closing
from pipeline_checks.reading.supply import Supply
from pipeline_checks.timing import host
from pipeline_checks.timing.load import Meter, Round

Step = Callable[[Any], Any]
Guard = Callable[..., Any]
"""Calls its first argument with the others, under a deadline."""
_END = object()


class StepError(Exception):
    """Carries what the user's step raised, which is no fault of the pipeline."""


@dataclass
class Pass:
    seconds: float = 0.0
    batches: int = 0
    waits: list[float] = field(default_factory=list)
    """For each batch, if it was clocked. The first includes making the iterator."""
    stepping: float = 0.0
    steady: float = 0.0
    """Of a pass that is cut short: the seconds after its start-up."""
    load: Round = Round(0)  # noqa: RUF009


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """Coverage would slow Python down, and against a git ref only on one side."""
    tracer, stops_collector = sys.gettrace(), host.disable_gc and gc.isenabled()
    sys.settrace(None)
    if stops_collector:
        gc.disable()
    try:
        yield
    finally:
        if stops_collector:
            gc.enable()
        sys.settrace(tracer)


class Loop:
    def __init__(
        self, pipeline: Any, step: Step | None, steps: int | None, destination: Destination
    ) -> None:
        self._supply = Supply(pipeline)
        self._step = step
        self._steps = steps
        self._destination = destination
        self._epoch = 0

    @property
    def adapter(self) -> Adapter | None:
        return self._supply.adapter

    def finish(self) -> bool:
        return self._supply.finish()

    def bare(self, start_up: int = 0, steady: int | None = None) -> Pass:
        """A pass with no clock inside it, or only so many batches of start-up and after that."""
        made = Pass()
        with _untraced(), self._timed(made) as batches:
            if steady is None:
                made.batches = self._run(batches)
            else:
                self._run(itertools.islice(batches, start_up))
                start = perf_counter()
                made.batches = self._run(itertools.islice(batches, steady))
                made.steady = perf_counter() - start
        return made

    def _run(self, batches: Iterator[Any]) -> int:
        # Batches are counted by what `compress` takes from this, which costs next to nothing.
        tally, step = itertools.repeat(True, sys.maxsize), self._step
        if step is None:
            collections.deque(itertools.compress(batches, tally), maxlen=0)
        else:
            for batch in itertools.compress(batches, tally):
                try:
                    _output = step(
                        batch
                    )  # JAX can only be asked to finish what is still referred to
                except Exception as error:
                    raise StepError from error
        self._destination.wait()
        return sys.maxsize - operator.length_hint(tally)

    def clocked(self, guard: Guard, most: float = math.inf, seconds: float = math.inf) -> Pass:
        """A pass that times each wait and each step, and learns which devices they use."""
        made, destination, end = Pass(), self._destination, monotonic() + seconds
        with self._timed(made, guard) as batches:
            asked = perf_counter() - made.seconds
            while (batch := guard(next, batches, _END)) is not _END:
                destination.wait()
                got = perf_counter()
                made.waits.append(got - asked)
                made.batches += 1
                if made.batches == 1:
                    destination.note_batch(batch)
                if self._step is not None:
                    try:
                        output = self._step(batch)
                    except Exception as error:
                        raise StepError from error
                    if made.batches == 1:
                        destination.note_output(output)
                    destination.wait()
                    made.stepping += perf_counter() - got
                if made.batches >= most or (made.batches > 1 and monotonic() > end):
                    break
                asked = perf_counter()
        return made

    @contextlib.contextmanager
    def _timed(self, made: Pass, guard: Guard = operator.call) -> Iterator[Iterator[Any]]:
        """Opens an epoch, and adds to `made.seconds` all that a training loop would pay for it."""
        self._epoch += 1
        meter = Meter()
        if self._supply.factory:
            start = perf_counter()
            built = guard(self._supply.build, self._epoch)
            made.seconds = perf_counter() - start
            self._supply.adopt(built)
        adapter = self.adapter
        assert adapter is not None
        start = perf_counter()
        guard(adapter.begin_epoch)
        iterator = guard(adapter.open)
        try:
            batches = iterator
            if self._steps is not None:
                batches = itertools.islice(batches, self._steps)
            if self._destination.moves:
                batches = map(self._destination.deliver, batches)
            opened = perf_counter()
            made.seconds += opened - start
            yield batches
            guard(adapter.end_epoch)
            self._destination.wait()
            made.seconds += perf_counter() - opened
            made.load = meter.round(made.seconds)
        finally:
            wait = closing(adapter, iterator)
            wait()
