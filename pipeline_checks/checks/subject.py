"""One recorded pipeline with what the user said about it: what every check starts from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline_checks.checks.identity import Identity, identify
from pipeline_checks.checks.passes import Window, passes
from pipeline_checks.checks.tally import among
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.loaders.base import Origin, Structure, Suspect
from pipeline_checks.recording.data import Epoch, Recording
from pipeline_checks.recording.source import Source

Results = Iterator[Finding | Unchecked]
KEY = "key= (a function from a batch to its samples' ids)"


class MoreEpochs(Unchecked):
    """So far it may be chance. Whoever reads the pipeline should go on."""

    def __init__(self, code: str, reason: str, needs: str = "more epochs=") -> None:
        super().__init__(code, reason, needs)


def suspect_for(structure: Structure, *topics: str) -> Suspect | None:
    return next((s for topic in topics for s in structure.suspects if topic in s.codes), None)


def blamed(finding: Finding, structure: Structure, suspect: Suspect | None) -> Finding:
    if suspect is None:
        return finding
    return dataclasses.replace(
        finding, stages=structure.stages, at=suspect.at, cause=suspect.cause, fix=suspect.fix
    )


@dataclass
class Subject:
    recording: Recording
    stated_size: int | None = None
    stated_source: Source | None = None
    key: Callable[[Any], Any] | None = None
    origin: Origin | None = None
    training: bool = True
    strict: bool = False
    """An assertion asks for this very property, so the usual leniency of training is off."""
    augmented: bool = False
    validating: bool = False
    """It only feeds a metric, which does not depend on the order."""

    @property
    def structure(self) -> Structure:
        return self.recording.structure

    @functools.cached_property
    def identity(self) -> Identity:
        return identify(self.recording)

    @functools.cached_property
    def batch_size(self) -> int:
        return max(int(epoch.sizes.max(initial=1)) for epoch in self.recording.epochs)

    @functools.cached_property
    def size(self) -> int | None:
        """The samples in one pass over the data."""
        stated = self.stated_size or (self.stated_source.size if self.stated_source else None)
        own, declared = self.structure.size, self.structure.batch_size
        if own and declared and self.batch_size != min(declared, own * self.structure.passes):
            # Something after the batching stage changes the number of rows.
            own = own if self.structure.finite is False and self.batch_size == declared else None
        return stated or own

    @property
    def stated(self) -> bool:
        return bool(self.stated_size or self.stated_source)

    @functools.cached_property
    def windows(self) -> list[Window]:
        """The passes over the data. They are the epochs, unless a stream runs through them."""
        return passes(self.recording, self.identity, self.size, self.stated)

    @functools.cached_property
    def start(self) -> Source | None:
        """The arrays that the pipeline starts from, if they have a row for each sample."""
        if self.origin is None:
            return None
        try:
            source = Source(self.origin.arrays, self.origin.part)
        except (TypeError, ValueError):  # the user never said that these are arrays
            return None
        return source if self.size in (None, source.size) else None

    @property
    def own_source(self) -> Source | None:
        """The same, if the samples are made from nothing else."""
        return None if self.origin and self.origin.joined else self.start

    @functools.cached_property
    def source(self) -> Source | None:
        unchanged = self.origin is not None and self.origin.unchanged
        return self.stated_source or (self.own_source if unchanged else None)

    @functools.cached_property
    def _against_source(self) -> tuple[np.ndarray, Callable[[Epoch], np.ndarray]] | None:
        source, recording, identity = self.source, self.recording, self.identity
        if source is None or identity.blind:
            return None
        rows, view = source.keys(self.key) if self.key else None, identity.of
        if rows is None:
            columns = list(recording.epochs[0].columns)
            known = source.match(recording)
            paths = [
                p for p in identity.paths or columns if p in known or p not in recording.leaves
            ]
            rows = source.fingerprints(recording, paths)
            if set(paths) != set(identity.paths or ()):
                view = lambda epoch: epoch.of(paths)  # noqa: E731
        if rows is None:
            return None
        seen = view(recording.epochs[0])[:200]
        found = any(among(rows[at : at + 2**19], seen).any() for at in range(0, len(rows), 2**19))
        return (rows, view) if found else None

    @property
    def source_ids(self) -> np.ndarray | None:
        """The source's rows, if the samples delivered can be told among them."""
        return self._against_source[0] if self._against_source else None

    def as_in_source(self, window: Window) -> np.ndarray:
        assert self._against_source
        return window.column(self._against_source[1])

    def finding(self, code: str, message: str, fix: str, *topics: str, **more: Any) -> Finding:
        """A finding, pinned on the first stage that fits `topics` (by default, its code)."""
        suspect = suspect_for(self.structure, *(topics or [code]))
        return blamed(Finding(code, message, fix, **more), self.structure, suspect)

    def within(
        self, window: Window, position: int, code: str, what: str, fix: str, *topics: str
    ) -> Finding:
        """A finding about one window, which shows at `position` in it."""
        epoch, step = window.place(position)
        return self.finding(code, f"{window.name} {what}", fix, *topics, epoch=epoch, step=step)

    def proven(self, *codes: str) -> Iterator[Finding]:
        """What the structure alone proves."""
        for suspect in self.structure.suspects:
            if suspect.proof and suspect.codes[0] in codes:
                yield blamed(Finding(suspect.codes[0], suspect.proof), self.structure, suspect)
