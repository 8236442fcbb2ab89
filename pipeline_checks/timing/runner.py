"""One pipeline under the clock: a guarded warm-up, then as many passes as are asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline_checks.adapters import is_factory
from pipeline_checks.adapters.devices import Destination
from pipeline_checks.checks.observed import Observed
from pipeline_checks.checks.same_data import keeping_all
from pipeline_checks.core import arguments
from pipeline_checks.core.display import count
from pipeline_checks.core.findings import Finding, PipelineAssertionError
from pipeline_checks.recording import Plan, read, record
from pipeline_checks.recording.data import Epoch
from pipeline_checks.recording.deadline import Deadline, Stalled
from pipeline_checks.timing.passes import Guard, Loop, Pass, Step, StepError
from pipeline_checks.timing.results import Timing

_SPENT_BELOW = 0.8
"""Random filters and buckets vary a pass's length a little. Below this share it has run out."""


class Runner:
    def __init__(
        self,
        pipeline: Any,
        *,
        name: str = "the pipeline",
        step: Step | None = None,
        steps: int | None = None,
        steps_name: str = "steps",
        key: Callable[[Any], Any] | None = None,
        batched: bool | None = None,
        identify: bool = False,
        device: str = "cpu",
        timeout: float = 60,
    ) -> None:
        if step is not None:
            arguments.function("step", step, "takes a batch")
        self._pipeline, self._name, self._steps_name = pipeline, name, steps_name
        self._stepped, self.keyed = step is not None, key is not None
        self._steps = arguments.whole_or_none(steps_name, steps)
        self._timeout = arguments.positive("timeout", timeout)
        self._reading: dict[str, Any] = {"key": key, "batched": batched, "timeout": timeout}
        self._reading["detail"] = "identity" if identify else "count"
        self.destination = Destination(device)
        self._loop = Loop(pipeline, step, self._steps, self.destination)
        if steps is None and isinstance(pipeline, Iterator):
            raise ValueError(
                f"{name} is a {type(pipeline).__name__}, which one pass would use up; pass the "
                f"function that makes it, or {steps_name}= if it has no end."
            )
        self.samples = self.batches = 0
        self.ids = np.empty(0, np.uint64)
        self._pace = 0.0
        self._cold = False

    def rest(self) -> None:
        """End the workers that passes have left running. More rounds may follow."""
        self._cold |= self._loop.finish()

    def prepare(self) -> Timing:
        """Warm up and count, then clock each batch of one pass. That pass is the only round."""
        epoch = self.read()
        self.ids, self.samples, self.batches = epoch.ids, epoch.samples, epoch.steps
        if self._stepped or self.destination.moves:
            self.clocked()  # pays for tracing the step
        made = self.clocked()
        percentiles = (50, 90, 99)
        waits = np.percentile(made.waits[1:] or made.waits, percentiles).tolist()
        return Timing(
            samples=self.samples,
            batches=self.batches,
            rounds=(made.seconds,),
            first_batch_seconds=made.waits[0],
            batch_seconds=dict(zip(percentiles, waits)),
            wait_share=self.wait_share(made) if self._stepped else None,
            device=self.destination.name,
            warm_cache=self._warm_cache(),
        )

    def round(self) -> float:
        if self._cold:
            self._cold = False
            self.clocked()  # starts them again
        # A timed pass reports no progress, so the limit is for all of it.
        made = self._guarded(lambda guard: guard(self._loop.bare), self._timeout + 10 * self._pace)
        return max(made.seconds, 1e-9) * self.batches / made.batches

    def clocked(self) -> Pass:
        made = self._guarded(self._loop.clocked, self._timeout)
        self._pace = made.seconds
        return made

    def wait_share(self, made: Pass) -> float:
        # Start-up is paid once an epoch, so it would weigh too much in a pass that is cut short.
        waits = made.waits[1:] if self._steps and made.batches > 1 else made.waits
        waiting = sum(waits)
        if self.destination.runs_ahead:
            # Left to itself, Python fetches while the device is still busy with the last step.
            waiting = min(waiting, max(0.0, self.round() - made.stepping))
        return waiting / (waiting + made.stepping * len(waits) / made.batches or 1)

    def read(self) -> Epoch:
        """One pass with no clock, which is safe against any hang."""
        options = {"steps_per_epoch": self._steps, "twin": False, **self._reading}
        recording = record(self._pipeline, epochs=1, **options)
        fault = recording.fault
        if fault and fault.code == "never-ends":
            raise ValueError(
                f"{self._name} never ends; pass {self._steps_name}= to cut each pass. "
                f"({fault.message})"
            )
        if fault and fault.code == "empty" and self.batches:
            raise self._ran_out(0)
        if fault and fault.code != "runs-out":
            raise PipelineAssertionError([self._named(fault)])
        (epoch,) = recording.epochs
        if fault:
            raise self._ran_out(epoch.steps)
        return epoch

    def observe(self) -> Observed:
        """One pass with its values, to find out how it differs from another pipeline's."""
        options = {**self._reading, "detail": "values", "steps_per_epoch": self._steps}
        return Observed(read(self._pipeline, keeping_all(Plan(twin=False, **options))))

    def _guarded(self, run: Callable[[Guard], Pass], seconds: float) -> Pass:
        try:
            with Deadline(seconds) as deadline:
                made = run(deadline.call)
        except StepError as carrier:
            theirs = carrier.__cause__
        except Stalled:
            fix = "look for a wait that nothing ends; if it is only slow, raise timeout=."
            stalled = Finding("stalls", f"a timed pass was given up after {seconds:.0f} s.", fix)
            raise PipelineAssertionError([self._named(stalled)]) from None
        except Exception as error:
            message = f"a timed pass raised {type(error).__name__}: {error}"
            raised = Finding("pipeline-error", message, error=error)
            raise PipelineAssertionError([self._named(raised)]) from error
        else:
            if made.batches < (self._steps or _SPENT_BELOW * self.batches):
                raise self._ran_out(made.batches)
            self.destination.verify()
            return made
        assert theirs is not None
        raise theirs

    def _warm_cache(self) -> bool | None:
        assert self._loop.adapter is not None
        if not self._loop.adapter.structure.cached:
            return False
        return None if self._steps or is_factory(self._pipeline) else True

    def _named(self, finding: Finding) -> Finding:
        named = f"{self._name}: {finding.message}"
        return (
            finding if self._name == "the pipeline" else dataclasses.replace(finding, message=named)
        )

    def _ran_out(self, batches: int) -> PipelineAssertionError:
        got = f"{self._name} ran out after {count(batches, 'batch')}"
        if self.batches:
            message = f"{got}, though its first pass had {self.batches:,}."
            fix = "pass a function that makes a new generator for each pass."
        else:
            message = f"{got}, and {self._steps_name} is {self._steps}."
            fix = f"pass {self._steps_name}={batches}, or leave it out."
        return PipelineAssertionError([Finding("runs-out", message, fix)])
