"""Watches the script until its data can be judged, and then ends it."""

from __future__ import annotations

import dataclasses
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from pipeline_checks.api.watching import NO_TRAINING, install, report_of, with_errors
from pipeline_checks.checks import order
from pipeline_checks.checks.observed import MoreEpochs, Observed
from pipeline_checks.command import ranks
from pipeline_checks.command.job import Parent
from pipeline_checks.core import locations
from pipeline_checks.core.display import count
from pipeline_checks.loaders import adapter_for
from pipeline_checks.loaders.training import EPOCHS, Training
from pipeline_checks.reading import progress
from pipeline_checks.report.result import Report
from pipeline_checks.watching import seen, variables
from pipeline_checks.watching.passes import Pass, joined
from pipeline_checks.watching.seen import Seen
from pipeline_checks.watching.watcher import Source, Watcher

_PASS_SHARE = 0.2  # of the budget: two training passes and one of evaluation fit into the next
_LOOP_SHARE = 0.7  # the rest is for reading the validation data, and for judging
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3  # for the other ranks to finish the epoch that one rank has finished
_STEPS_TO_TELL_RANKS = 16
_MOST_EPOCHS = 12
_SPAWNS = (
    "the script starts its own training processes, which cannot be watched. Start them with "
    "torchrun --nproc-per-node N -m pipeline_checks SCRIPT, or put pc.watch() in the function."
)


class Supervisor(Watcher):
    serves_copies = True

    def __init__(self, parent: Parent, ignore: Collection[str], seconds: float) -> None:
        super().__init__()
        self._parent, self._ignore, self._seconds = parent, ignore, seconds
        self._ranks = ranks.Ranks()
        self._start: float | None = None
        """When training was first seen. The script's set-up is no part of the budget."""
        self._cut_at: int | None = None
        """The steps after which a training pass is ended, so that the next one is seen too."""
        self._has_cut = False
        self._progress = progress.Progress()
        progress.in_logs = self._ranks.rank == 0
        patches = install(self)
        patches.when_imported(
            "torch.multiprocessing.spawn",
            lambda module: patches.wrap(module, "start_processes", self._refuse_to_spawn),
        )
        threading.Thread(target=self._keep_time, name="pipeline-checks-budget", daemon=True).start()

    def _refuse_to_spawn(self, *_: Any, **__: Any) -> NoReturn:
        self._parent.tell(None, _SPAWNS, [])
        self._parent.stop()

    def _keep_time(self) -> None:
        """In a thread, since the script may be in a long step or be waiting for another rank."""
        while True:
            time.sleep(_POLL_SECONDS)
            with self.safely():
                if self._start is None:
                    self._notice_training()
                    continue
                if self._progress.due:
                    steps = sum(each.steps for source in self.sources for each in source.passes)
                    self._progress.show(f"watching the loop: {count(steps, 'batch')}")
                if self._is_time_up(self._start):
                    self.conclude()

    def count_update(self, steps: int = 0, gradients: int = 0) -> None:
        super().count_update(steps, gradients)
        if self._start is None:
            self._start = time.monotonic()
            self._parent.training_began(self._start)

    def _notice_training(self) -> None:
        """Where no update shows, a pass is only known to have trained once it is over."""
        if self._start is None and (trained := seen.trained_on(self)):
            self._start = time.monotonic()
            self._parent.training_began(min(each[0].started for each in trained.values()))

    def _is_time_up(self, start: float) -> bool:
        if self._ranks.count > 1:
            self._cut_at = self._ranks.agreed("cut")
            if self._ranks.agreed("stop"):
                self._start = min(start, time.monotonic() + _GRACE_SECONDS - self._loop_seconds)
        return time.monotonic() - start > self._loop_seconds

    @property
    def _loop_seconds(self) -> float:
        return _LOOP_SHARE * self._seconds

    def should_end(self, current: Pass) -> bool:
        with self.safely():
            if self._start is None or not current.steps:
                return False
            source = next((each for each in self.sources if current in each.passes), None)
            passes = self.training_passes(source) if source else []
            if current in passes and self._stream_has_come_round(current):
                self.conclude()
            if self._is_cut(current, current in passes):
                self._has_cut = True
                current.end(exhausted=False)
                self._look()
                return True
        return False

    def _stream_has_come_round(self, current: Pass) -> bool:
        structure = current.adapter.structure
        return bool(structure.size) and current.recorder.samples > EPOCHS * (structure.size or 0)

    def _is_cut(self, current: Pass, trains: bool) -> bool:
        """Only a pass that is known to end is cut, since the loop must expect its end."""
        structure = current.adapter.structure
        if current.steps == structure.length or not structure.finite:
            return False
        is_late = time.monotonic() - current.started > _PASS_SHARE * self._seconds
        if not trains:
            return is_late and self.has_seen_training and self._ranks.count == 1
        if is_late and self._cut_at is None:
            several = self._ranks.count > 1
            ahead = current.steps + max(_STEPS_TO_TELL_RANKS, current.steps // 8)
            self._cut_at = self._ranks.agree("cut", ahead) if several else current.steps
        return current.steps >= (self._cut_at or sys.maxsize)

    def begin(self, adapter: Any, source: Source | None = None) -> Pass | None:
        current = super().begin(adapter, source)
        self._look()
        return current

    def end(self, current: Pass) -> None:
        super().end(current)
        with self.safely():
            self._look()

    def _look(self) -> None:
        """Conclude once some training data has been read often enough to judge its order."""
        self._notice_training()
        for passes in seen.trained_on(self).values():
            ended = [each for each in passes if each.recording]
            if len(ended) < 2:
                continue
            observed = Observed(joined(ended))
            results = order.changing_order(observed) if observed.readable else ()
            if len(ended) >= _MOST_EPOCHS or not any(isinstance(r, MoreEpochs) for r in results):
                self.conclude()

    def intercept(self, call: str, trainings: Callable[[], list[Training]]) -> None:
        if self.has_seen_training:
            self.conclude()
        place = f" at {line}" if (line := locations.caller()) else ""
        with self.reading():
            found = trainings()  # an error here is the script's own, as it would be in the call
        self._finish(
            [Seen(each) for each in found], "", [f"stopped in {call}(){place}, before it trained."]
        )

    def conclude(self, failure: str = "", has_ended: bool = False) -> NoReturn:
        with self.lock:
            self._finish(
                self._loops, failure and f"the script failed: {failure}", self._notes(has_ended)
            )

    def _loops(self) -> list[Seen]:
        self._add_unread_validation()
        return list(seen.of_loops(self))

    def _add_unread_validation(self) -> None:
        """A loop may not have got to its evaluation yet. Its variables show what it would read."""
        if (trained := next(iter(seen.trained_on(self)), None)) is None:
            return
        adapter = adapter_for(trained.pipeline)
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        for name, value in variables.variables(frame):
            is_new = all(value is not source.pipeline for source in self.sources)
            if is_new and variables.says_held_out(name) and adapter.has_batches_like(value):
                self.sources.append(Source(value, name, object()))

    def _notes(self, has_ended: bool) -> list[str]:
        notes = [] if has_ended else ["the script was stopped in its training loop."]
        if self._has_cut:
            notes.append("passes over the data were ended early, to fit into --max-seconds.")
        return notes

    def _finish(
        self, found: list[Seen] | Callable[[], list[Seen]], failure: str, notes: list[str]
    ) -> NoReturn:
        try:
            with self.lock, self.reading():
                self._progress.close()
                self._parent.training_began(time.monotonic())
                spent = time.monotonic() - self._start if self._start else 0
                seconds = max(self._seconds - spent, (1 - _LOOP_SHARE) * self._seconds)
                found = found() if callable(found) else found
                self._judge(found, failure, notes, seconds / max(len(found), 1))
        except BaseException as error:
            traceback.print_exc()
            self._parent.tell(None, f"the audit failed: {type(error).__name__}: {error}", notes)
        finally:
            self._parent.stop()

    def _judge(self, found: list[Seen], failure: str, notes: list[str], seconds: float) -> None:
        if self._ranks.count == 1:
            reports = [report_of(each, self._ignore, seconds) for each in found]
            self._tell(reports, failure, notes)
            return
        self._ranks.agree("stop", 1)
        own = [ranks.recorded(each.training, seconds / 2) for each in found]
        until = time.monotonic() + self._seconds + 10 * _GRACE_SECONDS
        if self._ranks.rank:
            self._ranks.send(ranks.summary_of(own, failure))
            self._parent.tell(None, "", [])
            self._ranks.wait_for("told", until + self._seconds)  # else torchrun might end rank 0
            return
        others = [self._ranks.receive(rank, until) for rank in range(1, self._ranks.count)]
        for rank, other in enumerate(others, 1):
            if other.failure or len(other.recordings) < len(own):
                failure = failure or f"on rank {rank}, {other.failure or 'no training was seen.'}"
        reports = []
        for n, each in enumerate(found):
            theirs = [(o.recordings[n], o.rows[n]) for o in others if n < len(o.recordings)]
            shards = [own[n], *(ranks.with_stores_of(own[n], *both) for both in theirs)]
            if len(shards) > 1:
                each = dataclasses.replace(
                    each, training=dataclasses.replace(each.training, pipeline=None)
                )
            more = {"shards": shards} if len(shards) > 1 else {}
            reports.append(report_of(each, self._ignore, seconds / 2, **more))
        self._tell(reports, failure, notes)
        self._ranks.agree("told", 1)

    def _tell(self, reports: list[Report], failure: str, notes: list[str]) -> None:
        if reports:
            self._parent.tell(with_errors(Report.merged(reports), self), failure, notes)
        else:
            errors = [f"watching failed with {error}" for error in self.errors]
            self._parent.tell(None, failure or NO_TRAINING, [*errors, *notes])
