"""What is left of the epochs once they are read: ids, fingerprints and a few whole samples."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline_checks.adapters.base import LeftOut, Structure
from pipeline_checks.adapters.fingerprint import Rows, combine
from pipeline_checks.adapters.origin import Origin
from pipeline_checks.adapters.probe import Probe
from pipeline_checks.core.display import count
from pipeline_checks.core.findings import Finding
from pipeline_checks.recording.layout import Path, name_of
from pipeline_checks.recording.padding import Padding

FORMAT = 2
"""Of a pickled recording. `formats.py` opens the earlier ones."""
ALL_LEAVES: Path = ("<all>",)
"""The one column of a recording that is too long to keep one per leaf."""


class Place(NamedTuple):
    """Both count from 1."""

    epoch: int
    step: int

    def __str__(self) -> str:
        return f"epoch {self.epoch}, step {self.step:,}"


@dataclass(frozen=True)
class Column:
    """One leaf over one epoch, with a row per sample. Only the hashes are always kept."""

    hashes: np.ndarray
    sketches: np.ndarray = field(default_factory=lambda: np.empty((0, 1), np.float32))
    """For the first samples, a few sums over all their values with fixed random signs."""
    changes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint16))
    """How often neighbouring values differ: low for a blank or short sample."""


@dataclass(frozen=True)
class Samples:
    """Whole samples from one epoch, chosen at random. With ids, each epoch keeps the same ones."""

    positions: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    """Where in the epoch each of them came, in rising order."""
    values: dict[Path, Rows] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.positions)


class Moments(NamedTuple):
    """Of each column of a table, over the first epoch."""

    rows: int
    low: np.ndarray
    high: np.ndarray
    sums: np.ndarray
    squares: np.ndarray


@dataclass(eq=False)
class Leaf:
    """One leaf over all epochs. Each dict gives the place where its key was first seen."""

    path: Path
    axis: int | None
    """The axis that counts samples."""
    shapes: dict[tuple[int | None, ...], Place] = field(default_factory=dict)
    """Enough of its shapes to show every length that each axis took."""
    dtypes: dict[str, Place] = field(default_factory=dict)
    devices: dict[str, Place] = field(default_factory=dict)
    low: tuple[float, Place] | None = None
    high: tuple[float, Place] | None = None
    non_finite: dict[str, tuple[int, Place]] = field(default_factory=dict)
    """For `NaN` and `inf`, how many samples have one."""
    padding: Padding | None = None
    sparse: bool = False
    moments: Moments | None = None
    constant: bool = True
    """For a leaf with no batch axis: it is the same in every batch."""

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def dtype(self) -> str:
        return next(iter(self.dtypes), "object")

    @property
    def shape(self) -> tuple[int | None, ...]:
        """One sample's shape, with None where it varies."""
        shapes = [tuple(n for i, n in enumerate(s) if i != self.axis) for s in self.shapes]
        return tuple(first if set(rest) <= {first} else None for first, *rest in zip(*shapes))

    @property
    def scalar(self) -> bool:
        return self.shape in ((), (1,))

    @property
    def numeric(self) -> bool:
        return self.dtype not in ("str", "object")

    @property
    def real(self) -> bool:
        return self.dtype.startswith("float")


@dataclass
class Epoch:
    sizes: np.ndarray
    """The number of samples at each step."""
    columns: dict[Path, Column]
    keys: np.ndarray | None
    fresh: bool
    """It began on a new iterator."""
    complete: bool
    """It reached the end of that iterator's pass."""
    rows: np.ndarray | None = None
    """The samples' traced ids."""
    stored: np.ndarray | None = None
    """Fingerprints of the samples as they were before the user's transforms."""
    zipped: tuple[np.ndarray, ...] = ()
    """The traced ids of what the samples were zipped with."""
    origin: Origin | None = None
    """What the traced ids refer to. It is not pickled."""
    kept: Samples = field(default_factory=Samples)
    signatures: np.ndarray | None = None
    """For finding near copies: a short signature of each of the first samples' pictures."""

    @property
    def steps(self) -> int:
        return len(self.sizes)

    @property
    def samples(self) -> int:
        return int(self.sizes.sum())

    def of(self, paths: list[Path]) -> np.ndarray:
        """Each sample's fingerprint over some of its leaves."""
        return combine(self.columns[path].hashes for path in sorted(paths, key=repr))

    def sample_name(self, position: int) -> str | None:
        """The file or source row of the sample at `position`, if it was traced."""
        if self.origin is None or self.rows is None or position >= len(self.rows):
            return None
        return self.origin.name(int(self.rows[position]))

    @functools.cached_property
    def content(self) -> np.ndarray:
        if self.columns:
            return self.of(list(self.columns))
        return np.empty(0, np.uint64) if self.rows is None else self.rows

    @property
    def ids(self) -> np.ndarray:
        """Each sample's key if there is one, or else its content's fingerprint."""
        return self.content if self.keys is None else self.keys


def step_of(sizes: np.ndarray, position: int) -> int:
    """The step, from 1, that delivered the sample at `position`."""
    return int(np.searchsorted(np.cumsum(sizes, dtype=np.int64), position, side="right")) + 1


@dataclass(frozen=True)
class Shortcut:
    """How data that did not fit the budget was read: all its ids, and the values of some."""

    ids: Recording
    left_out: LeftOut
    epochs: int
    """How many were asked for."""
    is_random: bool
    """False if no sample could be chosen, so that the values are those that came first."""
    load: Callable[[np.ndarray], Recording]
    """Reads the samples with these ids, among others."""


@dataclass(repr=False)
class Recording:
    """Some epochs of a pipeline, from `record`. Assertions take it in place of the pipeline.

    It can be pickled, and it holds up to 4 MiB of whole samples from each of three epochs.

    Attributes:
        epochs: Each has `steps`, `samples`, `sizes` (one per step) and `ids` (one per sample).

    >>> recording = pc.record([np.arange(4), np.arange(4, 6)], epochs=1)
    >>> recording, recording.epochs[0].sizes.tolist()
    (<Recording of 1 epoch: 2 batches, 6 samples>, [4, 2])
    """

    __module__ = "pipeline_checks"

    epochs: list[Epoch]
    leaves: dict[Path, Leaf]
    structure: Structure
    loop: str
    steps_per_epoch: int | None
    batched: bool = True
    fault: Finding | None = None
    """The first thing that was wrong with its length, or that ended the reading."""
    cut: bool = False
    """Reading was given up before the last epoch's end, though nothing was wrong."""
    batch_faults: list[Finding] = field(default_factory=list)
    """What only shows while the batches are at hand: changing structure, reused buffers."""
    tracing_note: str = ""
    """Why the samples have no traced ids, where this kind of pipeline can have them."""
    same_stores: bool = True
    """False if later epochs were built from other objects, whose rows may be other samples."""
    probe: Probe | None = None
    """Runs the pipeline's stages apart. Only the audit's own recordings have one."""
    shortcut: Shortcut | None = None
    """If there is one, the epochs hold only some of the samples."""
    ids_are_confirmed: bool = True
    """With ids alone: whether other samples have shown that an id always gives the same one."""

    @property
    def keyed(self) -> bool:
        return bool(self.epochs) and self.epochs[0].keys is not None

    @property
    def traced(self) -> bool:
        return bool(self.epochs) and self.epochs[0].rows is not None

    @property
    def per_sample(self) -> list[Leaf]:
        """The leaves that have a column."""
        return [self.leaves[p] for p in self.epochs[0].columns if p in self.leaves]

    def __repr__(self) -> str:
        steps = count(sum(epoch.steps for epoch in self.epochs), "batch")
        samples = count(sum(epoch.samples for epoch in self.epochs), "sample")
        return f"<Recording of {count(len(self.epochs), 'epoch')}: {steps}, {samples}>"

    def __getstate__(self) -> dict[str, Any]:
        from pipeline_checks.recording.inputs import stored_fingerprints

        # Another process has no origin to ask, so what leakage needs of it is worked out here.
        epochs = [
            dataclasses.replace(epoch, stored=stored_fingerprints(epoch), origin=None)
            for epoch in self.epochs
        ]
        return {**vars(self), "epochs": epochs, "format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from pipeline_checks.recording.formats import upgraded

        if state["format"] > FORMAT:
            raise ValueError("This recording is from a later pipeline-checks; upgrade to open it.")
        vars(self).update(upgraded(state))
