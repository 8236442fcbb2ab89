"""Works out which leaves say which sample it is, when augmentation changes the others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline_checks.checks.tally import among, distinct, signature, tally
from pipeline_checks.recording.data import ALL_LEAVES, Epoch, Recording
from pipeline_checks.recording.information import rows_are_telling
from pipeline_checks.recording.layout import Path, is_label

_RECURS = 0.3
_SLACK = 0.02


@dataclass(frozen=True)
class Identity:
    paths: list[Path] | None
    """The leaves that stay the same for a sample; None stands for the user's key."""
    whole: bool = False
    """They are all its leaves."""
    blind: bool = False
    """Nothing that recurs tells samples apart."""
    tells: Callable[[], bool] = lambda: True
    """Works out `telling`, which takes a while and which a healthy pipeline seldom needs."""

    @functools.cached_property
    def telling(self) -> bool:
        """Two deliveries that agree in them are one sample, not two that happen to be alike."""
        return not self.blind and self.tells()

    def of(self, epoch: Epoch) -> np.ndarray:
        return epoch.ids if self.paths is None or self.whole else epoch.of(self.paths)


def identify(recording: Recording) -> Identity:
    if recording.keyed:
        return Identity(None)
    paths = list(recording.epochs[0].columns)
    epochs = [epoch for epoch in recording.epochs if epoch.samples][:4]
    samples = recording.epochs[0].samples

    def telling(*choices: list[Path]) -> bool:
        leaves = recording.leaves
        return any(
            rows_are_telling((leaves[p] for p in leaves if {p, ALL_LEAVES} & set(each)), samples)
            for each in choices
        )

    def recurrence(chosen: list[Path]) -> float:
        ids = [epoch.of(chosen) for epoch in epochs]
        return float(among(ids[-1][:100_000], np.concatenate(ids[:-1])).mean())

    def grown(chosen: list[Path], least: float) -> list[Path]:
        for path in paths:
            if path not in chosen and recurrence([*chosen, path]) >= least:
                chosen = [*chosen, path]
        return chosen

    loose = any(leaf.axis is None and leaf.shape for leaf in recording.leaves.values())
    if loose and all(map(is_label, paths)):  # the inputs have no batch axis, as in graphs
        return Identity(paths, blind=True)
    whole = Identity(paths, whole=True, tells=functools.partial(telling, paths))
    if len(epochs) < 2 or signature(epochs[0].content) == signature(epochs[1].content):
        return whole
    if ALL_LEAVES in paths:
        seen = among(epochs[-1].content[:10_000], epochs[0].content).any()
        return whole if seen else Identity(paths, whole=True, blind=True)
    everything = recurrence(paths)
    if everything > 1 - _SLACK:
        return whole
    recurs = {path: recurrence([path]) for path in paths}
    paths = [path for path in paths if not _counts_steps(path, epochs, recurs)]
    for anchor in sorted(paths, key=lambda path: (-round(recurs[path], 2), is_label(path))):
        count = distinct(epochs[0].of([anchor]))
        fine = count >= 0.9 * samples or (count >= max(16, samples / 8) and not is_label(anchor))
        if fine and recurs[anchor] >= _RECURS:
            chosen = grown([anchor], recurs[anchor] - _SLACK)
            if len(chosen) == len(epochs[0].columns):
                return whole
            if _is_an_id(recording, chosen, recurs[anchor]):
                return Identity(chosen, tells=functools.partial(telling, [anchor], chosen))
    if everything >= _RECURS or (whole.telling and distinct(epochs[0].content) <= samples / 2):
        return whole
    stable = grown([], 1 - _SLACK)
    return Identity(stable or paths, whole=not stable, blind=True)


def _counts_steps(path: Path, epochs: list[Epoch], recurs: dict[Path, float]) -> bool:
    """`enumerate` after the shuffle numbers the positions, not the samples."""

    def frozen(path: Path) -> bool:
        return all(np.array_equal(epochs[0].of([path]), epoch.of([path])) for epoch in epochs[1:])

    counting = bool((np.diff(epochs[0].of([path])) == 1).all()) and frozen(path)
    return counting and any(share > 0.9 and not frozen(other) for other, share in recurs.items())


def _is_an_id(recording: Recording, chosen: list[Path], recurrence: float) -> bool:
    """A random number drawn for each sample, such as a time step, also recurs by chance."""
    first = recording.epochs[0]
    if any(
        not recording.leaves[path].scalar or not recording.leaves[path].numeric for path in chosen
    ):
        return True
    if sum(distinct(first.of([path])) > 1 for path in chosen) > 1:
        return True
    counts = tally(first.of(chosen))
    return recurrence > 0.5 and counts.most == counts.copies
