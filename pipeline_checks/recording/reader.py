"""Reads epochs as the training loop would."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline_checks import arguments
from pipeline_checks.display import count
from pipeline_checks.findings import Finding
from pipeline_checks.loaders import call_factory, handing_over, is_factory, loader_for, takes_epoch
from pipeline_checks.loaders.base import Loader, Origin, Structure
from pipeline_checks.recording import ending
from pipeline_checks.recording.data import Place, Recording
from pipeline_checks.recording.deadline import Deadline, Stalled, closing
from pipeline_checks.recording.information import rows_are_telling
from pipeline_checks.recording.layout import Path
from pipeline_checks.recording.padding import Padding
from pipeline_checks.recording.progress import Progress
from pipeline_checks.recording.recorder import Detail, Recorder

LOOPS = (None, "keras", "restart", "stream")
_END = object()
_STEPS_TO_SHOW_LIFE = 32
_TOO_MANY_PASSES = 20
_GIVE_UP_STEPS = 10_000


@dataclass(frozen=True)
class Plan:
    """How to read. The fields up to `timeout` are users' arguments."""

    epochs: int = 1
    steps_per_epoch: int | None = None
    key: Callable[[Any], Any] | None = None
    loop: str | None = None
    batched: bool | None = None
    timeout: float = 60
    detail: Detail = "values"
    size: int | None = None
    batches: int | None = None
    """What an epoch should hold; far more than that is taken for endless."""
    seconds: float | None = None
    evaluating: bool = False
    """Keras starts each evaluation on a new iterator."""
    whole_if_finite: bool = False
    """`steps_per_epoch` only applies if the pipeline is not known to end."""
    optional_key: bool = False
    """`key` was written for another pipeline, and may not fit this one."""
    visit: Callable[[Any, Place], None] | None = None
    """Is given every batch."""
    paddings: Mapping[Path, Padding | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        arguments.whole("epochs", self.epochs)
        arguments.whole_or_none("steps_per_epoch", self.steps_per_epoch)
        arguments.whole_or_none("size", self.size)
        arguments.one_of("loop", self.loop, LOOPS)
        arguments.one_of("batched", self.batched, (None, True, False))
        arguments.positive("timeout", self.timeout)
        if self.key is not None:
            arguments.function("key", self.key, "returns a batch's ids")


class _Stop(Exception):
    """Reading cannot go on."""

    def __init__(self, finding: Finding | None) -> None:
        self.finding = finding


class Reader:
    """One training run. Use it in a `with` block, which releases all that reading took."""

    def __init__(self, pipeline: Any, plan: Plan) -> None:
        self._plan = plan
        self._factory = pipeline if is_factory(pipeline) else None
        if self._factory:
            takes_epoch(self._factory)
        self.loader: Loader | None = None if self._factory else loader_for(pipeline)
        if plan.whole_if_finite and self.loader and self.loader.structure.finite:
            self._plan = dataclasses.replace(plan, steps_per_epoch=None)
        self._loop = plan.loop or (self.loader.loop if self.loader else "restart")
        if plan.evaluating and self._loop == "keras":
            self._loop = "restart"
        self._recorder = Recorder(
            plan.detail, plan.key, plan.batched, plan.paddings, plan.optional_key
        )
        self._deadline, self._progress = Deadline(plan.timeout, plan.seconds), Progress()
        self._iterator: Iterator[Any] | None = None
        self._length: int | None = None
        self._epoch = self._seen = 0
        self._fault: Finding | None = None
        self._trained = self.stopped = False

    def __enter__(self) -> Reader:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(self._deadline)
        self._stack.enter_context(handing_over(self._deadline.drain))
        self._stack.callback(self._progress.close)
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, contextlib.suppress(Exception, Stalled):
            self._let_go()

    def _let_go(self) -> None:
        self._close()
        if self.loader is not None:
            self.loader.finish()

    def _close(self, exhausted: bool = False) -> None:
        iterator, self._iterator, self._seen = self._iterator, None, 0
        if iterator is not None and self.loader is not None:
            wait = closing(self.loader, iterator)
            # tf.data may take as long to end its tuning thread as the pass took. At the data's end
            # it holds no file or lock, so the next epoch need not wait.
            if exhausted:
                self._stack.callback(wait)
            else:
                wait()

    def _guarded(self, function: Callable[..., Any], *given: Any, native: bool = False) -> Any:
        """Run the pipeline's own code. What goes wrong in it is a finding, not our error."""
        try:
            return function(*given) if native else self._deadline.call(function, *given)
        except Stalled as stall:
            at = Place(self._epoch, self._recorder.steps + self._deadline.pending + 1)
            finding = (
                None if self._deadline.spent else ending.stalled(stall, at, self._plan.timeout)
            )
        except Exception as error:
            finding = ending.raised(error, Place(self._epoch, self._recorder.steps + 1))
        raise _Stop(finding)

    def _prepare(self) -> Loader:
        if self._factory and (self._loop == "restart" or self._iterator is None):
            made = self._guarded(call_factory, self._factory, self._epoch - 1)
            if self.loader is None or made is not self.loader.pipeline:
                self._let_go()
                self.loader = loader_for(made, self._factory)
        assert self.loader is not None
        if not self._trained:
            self._trained = True
            self._length = self.loader.structure.length if self._loop == "keras" else None
            self._guarded(self.loader.before_training)
        return self.loader

    def read_epoch(self) -> None:
        recorder, steps = self._recorder, self._plan.steps_per_epoch
        self._epoch += 1
        recorder.begin_epoch()
        fresh = complete = False
        try:
            loader = self._prepare()
            recorder.structure = loader.structure
            self._guarded(loader.begin_epoch)
            one_stream = self._iterator is loader.pipeline or self._loop == "stream"
            if not one_stream and (self._loop == "restart" or not steps):
                self._close()
            if fresh := self._iterator is None:
                self._iterator = self._guarded(loader.open)
            complete = self._take(loader, self._limit(loader))
            if self._loop == "keras":
                complete = self._keras_moves_on(complete)
            elif complete and loader.native and self._loop == "restart":
                self._close(exhausted=True)
            self._guarded(loader.end_epoch)
        except _Stop as stop:
            self._fault, self.stopped = stop.finding, True
        recorder.end_epoch(fresh, complete)

    def _limit(self, loader: Loader) -> int | None:
        steps = self._plan.steps_per_epoch
        if not self._length or (not steps and loader.structure.length is not None):
            return steps
        return min(steps or self._length, self._length - self._seen)

    def _keras_moves_on(self, exhausted: bool) -> bool:
        """Keras learns an unknown length as one more than it is, and starts over at the length."""
        self._seen += self._recorder.steps + exhausted
        if exhausted:
            self._length = self._length or self._seen
        if ended := exhausted or bool(self._length and self._seen >= self._length):
            self._close(exhausted)
        return ended

    def _take(self, loader: Loader, limit: int | None) -> bool:
        """Record up to `limit` batches, and tell whether the data ended first."""
        recorder, iterator, start = self._recorder, self._iterator, time.monotonic()
        assert iterator is not None
        self._next_look, visit = 1024, self._plan.visit
        with contextlib.ExitStack() as stack:
            if loader.native:
                feed = loader.feed(iterator, limit, recorder.bundles_welcome and not visit)
                iterator = stack.enter_context(contextlib.closing(self._deadline.drain(feed)))  # type: ignore[type-var]
            while loader.native or recorder.steps != limit:
                if (item := self._guarded(next, iterator, _END, native=loader.native)) is _END:
                    break
                recorder.add(item, loader.native)
                if visit:
                    visit(item, Place(self._epoch, recorder.steps))
                del item
                if self._progress.due:
                    self._show_progress(limit or loader.structure.length)
                if limit is None:
                    self._look_for_an_end(loader.structure, time.monotonic() - start)
        return recorder.steps != limit

    def _show_progress(self, total: int | None) -> None:
        steps = self._recorder.steps
        done = f"{steps:,} of {count(total, 'batch')}" if total else count(steps, "batch")
        self._progress.show(f"reading epoch {self._epoch}: {done}")

    def _look_for_an_end(self, structure: Structure, seconds: float) -> None:
        plan, steps, samples = self._plan, self._recorder.steps, self._recorder.samples
        if structure.finite or (structure.finite is None and structure.length is not None):
            return
        why = ""
        if structure.finite is False:
            why = "and is built never to end" * (steps >= _STEPS_TO_SHOW_LIFE)
        elif plan.size or plan.batches:
            passes = samples / plan.size if plan.size else steps / (plan.batches or 1)
            if passes > _TOO_MANY_PASSES and (steps > 2000 or seconds > min(plan.timeout, 5)):
                why = f"{passes:.0f} times what it should hold"
        elif steps >= self._next_look:
            self._next_look *= 2
            recent = self._recorder.recent(200_000)
            distinct = len(np.unique(recent))
            if 0 < 50 * distinct <= len(recent) and rows_are_telling(
                self._recorder.leaves.values()
            ):
                why = f"and goes round the same {distinct:,} samples"
        elif steps >= _GIVE_UP_STEPS and seconds > plan.timeout and plan.seconds is None:
            raise _Stop(None)
        if why:
            raise _Stop(ending.endless(Place(self._epoch, steps), samples, why))

    def recording(self) -> Recording:
        plan, recorder = self._plan, self._recorder
        epochs, structure = recorder.epochs(), recorder.structure
        whole = epochs[:-1] if self.stopped else epochs
        short = ending.short(whole, plan.steps_per_epoch, plan.epochs, self._loop, structure.length)
        if (fault := short or self._fault) and self.loader:
            fault = self.loader.explain(fault)
        return Recording(
            epochs,
            recorder.leaves,
            structure,
            self._loop,
            plan.steps_per_epoch,
            batched=recorder.layout is None or bool(recorder.layout.batched),
            fault=fault,
            cut=self.stopped and self._fault is None,
            oddities=recorder.oddities(),
        )


def read(
    pipeline: Any, plan: Plan, more: Callable[[Recording, Origin | None], bool] | None = None
) -> tuple[Recording, Origin | None]:
    """Read the planned epochs, and further ones for as long as `more` asks.

    Also gives the arrays that the pipeline starts from, if it shows them.
    """
    with Reader(pipeline, plan) as reader:
        for _ in range(plan.epochs):
            if not reader.stopped:
                reader.read_epoch()
        recording, origin = reader.recording(), reader.loader.origin() if reader.loader else None
        while more and not reader.stopped and not recording.fault and more(recording, origin):
            for _ in range(1 + len(recording.epochs) // 4):
                if not reader.stopped:
                    reader.read_epoch()
            longer = reader.recording()
            if longer.cut or (longer.fault and longer.fault.code == "runs-out"):
                break  # these epochs were our idea, so the pipeline need not have them
            recording = longer
        return recording, origin


def record(pipeline: Any, **options: Any) -> Recording:
    """`read` with a `Plan`'s fields as arguments. What is wrong goes in `.fault`."""
    recording = read(pipeline, Plan(**options))[0]
    return dataclasses.replace(recording, fault=recording.fault or given_up(recording))


def given_up(recording: Recording) -> Finding | None:
    if not recording.cut:
        return None
    last = recording.epochs[-1]
    finding = ending.endless(
        Place(len(recording.epochs), last.steps), last.samples, "with no end in sight"
    )
    return dataclasses.replace(finding, fix=f"{finding.fix} If it is only long, raise timeout=.")
