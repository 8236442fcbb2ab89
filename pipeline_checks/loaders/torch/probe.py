"""Runs a DataLoader's transforms and its collate function on a few samples, in this process."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils import data

from pipeline_checks.core import locations
from pipeline_checks.loaders.dispatch import fields_of
from pipeline_checks.loaders.fingerprint import as_array
from pipeline_checks.loaders.probe import SAMPLES, Batcher, Leaves, Probe, Stage, tokenizer_in


def _arrays(sample: Any) -> Iterator[np.ndarray]:
    if not isinstance(sample, tuple) and isinstance(array := as_array(sample), np.ndarray):
        yield array
        return
    for part in sample if isinstance(sample, tuple | list) else (fields_of(sample) or {}).values():
        yield from _arrays(part)


def _leaves(samples: list[Any]) -> Leaves:
    return [list(leaf) for leaf in zip(*map(_arrays, samples))]


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _where(function: Any) -> str:
    inner = getattr(function, "lambd", function)  # torchvision's Lambda
    code = getattr(inner, "__code__", None)
    return locations.of_code(code) if code and locations.is_users(code.co_filename) else ""


class LoaderProbe(Probe):
    """It reads copies of the dataset, which may open a file that workers must open themselves."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._dataset = loader, loader.dataset
        self._rows: list[Any] = []
        if not isinstance(self._dataset, data.IterableDataset):
            some = np.linspace(0, len(self._dataset) - 1, SAMPLES).astype(int)
            self._rows = np.unique(some).tolist()
        while type(self._dataset) is data.Subset:
            self._rows = [int(self._dataset.indices[row]) for row in self._rows]
            self._dataset = self._dataset.dataset
        steps = getattr(getattr(self._dataset, "transform", None), "transforms", None)
        self._steps = steps if isinstance(steps, list) else []
        self._collates = loader.collate_fn not in (data.default_collate, data.default_convert)
        functions = [*self._steps, *([loader.collate_fn] if self._collates else [])]
        labels = (type(self._dataset).__name__, *map(_name, functions))
        self._stages = [Stage(labels, at, _where(f)) for at, f in enumerate([None, *functions])]

    def _samples(self, steps: int) -> list[Any]:
        dataset = copy.copy(self._dataset)
        if self._steps:
            dataset.transform = copy.copy(dataset.transform)
            vars(dataset.transform)["transforms"] = self._steps[:steps] or [lambda image: image]
        return [dataset[row] for row in self._rows]

    def outputs(self) -> Iterator[tuple[Stage, Leaves]]:
        if not self._rows:
            return
        for steps in range(len(self._steps) + 1):
            try:
                samples = self._samples(steps)
            except Exception:  # the rest of __getitem__ may need what a later transform makes
                continue
            yield self._stages[steps], _leaves(samples)
        if self._collates:
            batch = self._loader.collate_fn(self._samples(len(self._steps)))
            yield self._stages[-1], [list(leaf) for leaf in _arrays(batch) if leaf.ndim]

    def batch_stages(self) -> Iterator[tuple[Stage, int, Batcher]]:
        if self._collates and self._rows:
            samples = self._samples(len(self._steps))

            def collate(rows: list[int]) -> Any:
                return self._loader.collate_fn([copy.deepcopy(samples[row]) for row in rows])

            yield self._stages[-1], len(samples), collate

    def tokenizer(self) -> Any:
        return tokenizer_in(self._loader.collate_fn, self._dataset)
