"""Whether a saved iterator goes on as an unbroken one does."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from pipeline_checks import arguments
from pipeline_checks.assertions.examining import conclude, read_whole
from pipeline_checks.checks import order
from pipeline_checks.checks.subject import blamed, suspect_for
from pipeline_checks.findings import Finding, public
from pipeline_checks.loaders import is_factory, loader_for
from pipeline_checks.loaders.base import Loader
from pipeline_checks.recording import Plan, Recording, read

_STEPS_IF_UNKNOWN = 100


class _Run:
    """One build, stopped after some steps, and the state that it saved there."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self.state: Any = None
        self.refusal: Exception | None = None

    def loader(self) -> Loader:
        if is_factory(pipeline := self._build()):
            raise TypeError("build returned a function; pass one that returns the loader itself.")
        return loader_for(pipeline)

    def _go_on(self, loader: Loader, iterator: Iterator[Any], steps: int) -> Iterator[Any]:
        """The next steps, into the next epoch if this one ends."""
        for last in (False, True):
            try:
                for batch in itertools.islice(iterator, steps):
                    steps -= 1
                    yield batch
            finally:
                loader.close(iterator)
            if last or not steps:
                break
            if hasattr(loader.pipeline, "set_epoch"):
                loader.pipeline.set_epoch(1)
            iterator = loader.open()
        loader.finish()

    def unbroken(self, loader: Loader, stop: int, steps: int) -> Iterator[Any]:
        iterator = loader.open()
        for _ in itertools.islice(iterator, stop):
            pass
        try:
            self.state = loader.save(iterator)
        except Exception as error:
            self.refusal, steps = error, 0
        yield from self._go_on(loader, iterator, steps)

    def resumed(self, loader: Loader, steps: int) -> Iterator[Any]:
        try:
            iterator = loader.restore(self.state)
        except Exception as error:
            self.refusal = error
            return
        yield from self._go_on(loader, iterator, steps)


def _read(batches: Iterator[Any], loader: Loader, plan: Plan) -> Recording:
    with contextlib.closing(batches):  # type: ignore[type-var]
        layout = dataclasses.replace(plan, batched=plan.batched or loader.structure.batched)
        recording = read(batches, layout if plan.batched is None else plan)[0]
    if recording.fault and recording.fault.code != "empty":
        conclude([recording.fault])
    return recording


@public
def assert_resumable(
    build: Callable[[], Any],
    *,
    steps_per_epoch: int | None = None,
    batched: bool | None = None,
    timeout: float = 60,
) -> None:
    """An iterator that is saved, and restored into a new build, goes on as the unbroken one does.

    It is saved at the start, mid-epoch and at an epoch's last step, and followed into the next
    epoch. An endless pipeline needs `steps_per_epoch` unless it tells its size.
    """
    arguments.function("build", build, "makes the whole pipeline afresh")
    plan = Plan(batched=batched, timeout=timeout)
    run = _Run(build)
    first = run.loader()
    structure, length = first.structure, arguments.whole_or_none("steps_per_epoch", steps_per_epoch)
    if length is None and structure.finite is False:
        known = structure.size and structure.batch_size
        length = (
            -(-(structure.size or 0) // (structure.batch_size or 1)) if known else _STEPS_IF_UNKNOWN
        )
    counting = dataclasses.replace(plan, detail="count", steps_per_epoch=length)
    length = read_whole(first, counting).recording.epochs[0].steps
    for stop in sorted({0, length // 2, length}):
        steps, where = length - stop + max(1, length // 2), f"after step {stop:,} of {length:,}"
        loader = run.loader()
        recordings = [_read(run.unbroken(loader, stop, steps), loader, plan)]
        if run.refusal is None:
            loader = run.loader()
            recordings.append(_read(run.resumed(loader, steps), loader, plan))
        if run.refusal is not None:
            text = str(run.refusal).strip()[-300:]
            finding = Finding(
                "not-resumable",
                f"its state cannot be saved and restored {where}: {type(run.refusal).__name__}: {text}",
                "use a loader that has a state, such as torchdata's StatefulDataLoader or Grain.",
                step=stop,
                error=run.refusal,
            )
            conclude([blamed(finding, structure, suspect_for(structure, "not-resumable"))])
        a, b = (recording.epochs[0] for recording in recordings)
        if step := order.first_difference(a, b):
            epoch, within = divmod(stop + step - 1, length)
            finding = Finding(
                "not-resumable",
                f"saved {where} and restored, it parts from the unbroken run at epoch {epoch + 1}, "
                f"step {within + 1:,}: {order.how_they_differ(recordings[0], a, b)[1]}.",
                "seed every shuffle, and keep all that the order depends on in the saved state.",
                epoch=epoch + 1,
                step=within + 1,
            )
            suspect = suspect_for(structure, "not-resumable/order", "not-resumable")
            conclude([blamed(finding, structure, suspect)])
