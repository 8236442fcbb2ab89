"""Two copies for data that is too big to read: one of its ids alone, and one of a few samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline_checks.loaders.adapter import Selection
from pipeline_checks.loaders.origin import Trace
from pipeline_checks.loaders.torch.tracing import TracedCopy


class _Unloaded:
    """Stands in for a dataset, and loads nothing."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, _: Any) -> tuple[()]:
        return ()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_dataset"], name)


class IdsCopy(TracedCopy):
    """The loader's own iterator still runs, since it and accelerate's seed the sampler."""

    def _adjust(self, attributes: dict[str, Any]) -> None:
        attributes.update(dataset=_Unloaded(attributes["dataset"]), collate_fn=tuple)
        attributes.update(num_workers=0, persistent_workers=False, pin_memory=False, timeout=0)

    def unpack(self, item: Any) -> tuple[Any, Trace | None]:
        trace = super().unpack(item)[1]
        if trace is None or trace.rows is None:
            raise LookupError("the sampler's indices are not row numbers")
        return trace.rows, trace


class _Batches:
    """Stands in for a batch sampler."""

    def __init__(self, indices: np.ndarray, selection: Selection, endless: bool) -> None:
        self._indices, self._selection, self._endless = indices, selection, endless
        self._random = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self._selection.sizes)

    def __iter__(self) -> Iterator[list[int]]:
        for _ in itertools.count() if self._endless else range(1):
            regrouped = self._selection.regrouped
            indices = self._random.permutation(self._indices) if regrouped else self._indices
            for batch in np.split(indices, np.cumsum(self._selection.sizes)[:-1]):
                yield batch.tolist()


class SampleCopy(TracedCopy):
    def __init__(self, original: Any, selection: Selection, endless: bool) -> None:
        super().__init__(original)
        self._selection, self._endless = selection, endless
        self._batches: _Batches | None = None

    def _adjust(self, attributes: dict[str, Any]) -> None:
        assert self._tap is not None
        assert self.origin is not None
        if self._batches is None:
            indices, order = self._selection.ids.astype(np.int64), self.origin.order
            if order is not None:
                sorter = np.argsort(order)
                indices = sorter[order.searchsorted(indices, sorter=sorter)]
            self._batches = _Batches(indices, self._selection, self._endless)
        self._tap.tapped = self._batches
