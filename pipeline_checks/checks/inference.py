"""Infers which sample is which from content, for pipelines that cannot be traced.

Augmentation may change some leaves. Those that come again in the next epoch serve as the id.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from pipeline_checks.checks.identity import Identity, Kind
from pipeline_checks.checks.tally import among, distinct, signature, tally
from pipeline_checks.recording.epochs import ALL_LEAVES, Epoch
from pipeline_checks.recording.information import Information
from pipeline_checks.recording.layout import Path
from pipeline_checks.recording.recording import Recording

_RECURS = 0.3  # a flip on each axis leaves a quarter of the samples as they were
_SLACK = 0.02  # a dropped last batch makes this share of the next epoch new
_EPOCHS_COMPARED = 4
_SAMPLES_COMPARED = 100_000
_FEWEST_IDS = 16


def content_identity(recording: Recording, labels: Collection[Path]) -> Identity:
    return _Inference(recording, labels).identity()


class _Inference:
    def __init__(self, recording: Recording, labels: Collection[Path]) -> None:
        self._recording, self._labels = recording, labels
        self._first = recording.epochs[0]
        self._paths = list(self._first.columns)
        self._epochs = [epoch for epoch in recording.epochs if epoch.samples][:_EPOCHS_COMPARED]

    def identity(self) -> Identity:
        paths, epochs = self._paths, self._epochs
        if not paths or self._inputs_have_no_batch_axis():
            return self._over(paths, Kind.UNKNOWN, is_all_content=False)
        everything = self._over(paths)
        if len(epochs) < 2 or signature(epochs[0].content) == signature(epochs[1].content):
            return everything
        if ALL_LEAVES in paths:
            seen = among(epochs[-1].content[:_SAMPLES_COMPARED], epochs[0].content).any()
            return everything if seen else self._over(paths, Kind.UNKNOWN)
        if (recurs := self._recurrence(paths)) > 1 - _SLACK:
            return everything
        if found := self._before_transforms() or self._by_some_leaves():
            return found
        few = distinct(epochs[0].content) <= self._first.samples / 2
        if recurs >= _RECURS or (few and everything.is_unique):
            return everything
        steady = self._grown([], 1 - _SLACK)
        return self._over(steady or paths, Kind.UNKNOWN, is_all_content=not steady)

    def _over(
        self, paths: list[Path], kind: Kind = Kind.CONTENT, is_all_content: bool | None = None
    ) -> Identity:
        is_all = len(paths) == len(self._first.columns)
        return Identity(
            kind,
            (lambda epoch: epoch.content) if is_all else (lambda epoch: epoch.of(paths)),
            paths,
            is_all if is_all_content is None else is_all_content,
            uniqueness=functools.partial(self._tells_apart, paths),
        )

    def _tells_apart(self, paths: list[Path]) -> bool:
        leaves = self._recording.leaves
        chosen = (leaf for path, leaf in leaves.items() if {path, ALL_LEAVES} & set(paths))
        return Information(self._first.kept).tells_apart(chosen, self._first.samples)

    def _inputs_have_no_batch_axis(self) -> bool:
        """As in graphs, whose nodes are laid end to end."""
        loose = any(leaf.axis is None and leaf.shape for leaf in self._recording.leaves.values())
        return loose and all(path in self._labels for path in self._paths)

    def _recurrence(self, paths: list[Path]) -> float:
        """The share of the last epoch whose values in these leaves came in an earlier one."""
        return _recurring([epoch.of(paths) for epoch in self._epochs])

    def _grown(self, chosen: list[Path], least: float) -> list[Path]:
        for path in self._paths:
            if path not in chosen and self._recurrence([*chosen, path]) >= least:
                chosen = [*chosen, path]
        return chosen

    def _before_transforms(self) -> Identity | None:
        stored = [epoch.stored for epoch in self._epochs if epoch.stored is not None]
        if len(stored) < len(self._epochs) or _recurring(stored) < _RECURS:
            return None
        return Identity(
            Kind.CONTENT,
            lambda epoch: epoch.content if epoch.stored is None else epoch.stored,
            uniqueness=lambda: (
                distinct(stored[0]) >= _FEWEST_IDS and self._tells_apart(self._paths)
            ),
        )

    def _by_some_leaves(self) -> Identity | None:
        recurs = {path: self._recurrence([path]) for path in self._paths}
        self._paths = [p for p in self._paths if not _counts_steps(p, self._epochs, recurs)]
        ranked = sorted(self._paths, key=lambda p: (-round(recurs[p], 2), p in self._labels))
        for anchor in ranked:
            if recurs[anchor] >= _RECURS and self._has_many_values(anchor):
                chosen = self._grown([anchor], recurs[anchor] - _SLACK)
                if len(chosen) == len(self._first.columns) or self._is_id(chosen, recurs[anchor]):
                    return self._over(chosen)
        return None

    def _has_many_values(self, path: Path) -> bool:
        different, samples = distinct(self._first.of([path])), self._first.samples
        if path in self._labels:
            return different >= 0.9 * samples
        return different >= min(0.9 * samples, max(_FEWEST_IDS, samples / 8))

    def _is_id(self, chosen: list[Path], recurrence: float) -> bool:
        """A random number drawn for each sample, such as a time step, also recurs by chance."""
        leaves = [self._recording.leaves[path] for path in chosen]
        if not all(leaf.scalar and leaf.numeric for leaf in leaves):
            return True
        if sum(distinct(self._first.of([path])) > 1 for path in chosen) > 1:
            return True
        counts = tally(self._first.of(chosen))
        return recurrence > 0.5 and counts.most == counts.copies


def _recurring(ids: list[np.ndarray]) -> float:
    return float(among(ids[-1][:_SAMPLES_COMPARED], np.concatenate(ids[:-1])).mean())


def _counts_steps(path: Path, epochs: list[Epoch], recurs: dict[Path, float]) -> bool:
    """`enumerate` after the shuffle numbers the positions, not the samples."""

    def frozen(path: Path) -> bool:
        return all(np.array_equal(epochs[0].of([path]), epoch.of([path])) for epoch in epochs[1:])

    counting = bool((np.diff(epochs[0].of([path])) == 1).all()) and frozen(path)
    return counting and any(share > 0.9 and not frozen(other) for other, share in recurs.items())
