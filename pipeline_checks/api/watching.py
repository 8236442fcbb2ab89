"""`watch`: audits whatever trains inside a `with` block."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, Self

from pipeline_checks.api.audit_steps import accepted_codes
from pipeline_checks.api.auditing import audit_training
from pipeline_checks.checks.observed import MORE_TIME
from pipeline_checks.core import arguments
from pipeline_checks.core.findings import Finding, Unchecked, public
from pipeline_checks.core.patches import Patches
from pipeline_checks.loaders.training import Training
from pipeline_checks.recording.recording import Recording
from pipeline_checks.report.result import Report
from pipeline_checks.watching import keras, seen, tensorflow, torch
from pipeline_checks.watching.seen import Seen
from pipeline_checks.watching.watcher import Source, Watcher

NO_TRAINING = (
    "no training was seen: no call of fit() or train(), and no loop that takes its batches from a "
    "DataLoader or a tf.data.Dataset."
)
_MOST_FITS = 8


def install(watcher: Watcher) -> Patches:
    patches = Patches(watcher.fail)
    for framework in (torch, tensorflow, keras):
        framework.install(patches, watcher)
    return patches


def report_of(each: Seen, ignore: Collection[str], seconds: float, **more: Any) -> Report:
    """The audit's report, in words that suit someone who has not called it."""
    report = audit_training(each.training, ignore=ignore, max_seconds=seconds, **more)
    if not each.is_held_out and (shared := next(filter(_is_all_shared, report.findings), None)):
        alone = dataclasses.replace(each.training, validation=None)
        report = audit_training(alone, ignore=ignore, max_seconds=seconds, **more)
        cause = "That is as it should be if this loader measures the model on its training data."
        report.warnings.append(dataclasses.replace(shared, cause=cause, is_warning=True))
    report = report.with_open(list(_left_by_short_passes(each.training, report, ignore)))
    read = [f"the loop read {each.description}."] if each.description else []
    unchecked = [Unchecked(q.code, q.reason, _where_to_pass(q.needs)) for q in report.unchecked]
    return dataclasses.replace(report, unchecked=unchecked, notes=[*read, *report.notes])


def _where_to_pass(needs: str) -> str:
    if needs == MORE_TIME:
        return f"{MORE_TIME} (--max-seconds for the command)"
    return needs and f"{needs} to pc.audit"


def _is_all_shared(finding: Finding) -> bool:
    return finding.code == "leakage" and bool(finding.total) and finding.affected == finding.total


def _left_by_short_passes(
    training: Training, report: Report, ignore: Collection[str]
) -> Iterable[Unchecked]:
    recording = training.pipeline
    if not isinstance(recording, Recording) or any(epoch.complete for epoch in recording.epochs):
        return
    if sum(epoch.samples for epoch in recording.epochs[:1]) >= (recording.structure.size or 1e99):
        return
    decided = {*ignore, *(each.code for each in (*report.findings, *report.unchecked))}  # type: ignore[attr-defined]
    for code in ("missing-samples", *(["leakage"] if training.validation is not None else [])):
        if code not in decided:
            yield Unchecked(code, "the loop did not get to the end of its data.", "the pipeline")


def with_errors(report: Report, watcher: Watcher) -> Report:
    failed = [Unchecked("undecided", f"watching failed with {e}", "") for e in watcher.errors]
    return dataclasses.replace(report, unchecked=[*report.unchecked, *failed])


class Watching(Watcher):
    """What `watch` returns."""

    def __init__(self, ignore: Collection[str], seconds: float) -> None:
        super().__init__()
        self._ignore, self._seconds = ignore, seconds
        self._reports: list[Report] = []
        self._fits: dict[object, Training] = {}
        self._report: Report | None = None
        self.trained = False

    def __enter__(self) -> Self:
        self._patches = install(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()
        everything: list[Seen] = []
        with self.safely():
            fits = (seen.of_fit(t) for t in self._fits.values() if isinstance(t.pipeline, Source))
            everything = [*(Seen(fit) for fit in fits if fit), *seen.of_loops(self)]
        for each in everything:
            self._audit(each)
        self.trained = bool(self._reports or self.errors)
        nothing = Report([], [Unchecked("undecided", NO_TRAINING, "")])
        self._report = with_errors(Report.merged(self._reports or [nothing]), self)
        self.sources.clear()
        self._fits.clear()

    def _audit(self, each: Seen) -> None:
        with self.safely():
            self._reports.append(report_of(each, self._ignore, self._seconds))

    def after_fit(self, training: Training) -> None:
        """Files may be gone when the block ends, so they are read now. Recordings can wait."""
        data = id(training.pipeline)
        if data in self._fits or len(self._fits) == _MOST_FITS:
            return
        self._fits[data] = training
        if not isinstance(training.pipeline, Source) and (fit := seen.of_fit(training)):
            self._audit(Seen(fit))

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("The report is made when the with block ends; read it after that.")
        return self._report

    def __repr__(self) -> str:
        return "<watching>" if self._report is None else repr(self._report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


@public
def watch(*, ignore: Collection[str] = (), max_seconds: float = 60) -> Watching:
    """Audit whatever trains inside a `with` block, as it runs.

    It sees Keras' `fit`, Lightning, Hugging Face's `Trainer`, and Python loops over a `DataLoader`
    or a `tf.data.Dataset`. Training gets the same batches and ends with the same weights, and an
    error of this library only shows in the report. A frozen shuffle takes two epochs to see.

    Args:
        ignore: Codes that are accepted. They go to `report.ignored`.
        max_seconds: The budget for reading the arrays or the dataset that a `fit` was given.

    Returns:
        A context manager. When its block has ended, its `report` is a `Report`.

    >>> import keras
    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> x, y = np.split(np.random.default_rng(0).normal(size=(200, 9)), [8], axis=1)
    >>> with pc.watch() as watching:
    ...     _ = model.fit(x, y, validation_data=(x[:20], y[:20]), verbose=0)
    >>> [finding.code for finding in watching.report.findings]
    ['leakage']
    """
    return Watching(accepted_codes(ignore), arguments.positive("max_seconds", max_seconds))
