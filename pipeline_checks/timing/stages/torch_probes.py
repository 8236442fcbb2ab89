"""A copy of a `DataLoader` that times fetching and collating where they run, in its workers."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any

import numpy as np
from torch.utils import data

_tally = threading.local()


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, np.ndarray]:
    """The result, and the seconds that it took on the clock and on a core."""
    wall, core = perf_counter(), thread_time()
    result = function(*arguments)
    return result, np.array([perf_counter() - wall, thread_time() - core])


def _fetch(function: Callable[..., Any], *arguments: Any) -> Any:
    result, spent = _timed(function, *arguments)
    _tally.fetching = getattr(_tally, "fetching", 0) + spent
    return result


class _Proxy:
    """A worker_init_fn reads and sets attributes on the dataset, so they go to the real one."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_probed"] = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "_probed":  # while being unpickled
            raise AttributeError(name)
        return getattr(self._probed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._probed, name, value)

    def __len__(self) -> int:
        return len(self._probed)


class _Indexed(_Proxy):
    def __getitem__(self, index: Any) -> Any:
        return _fetch(self._probed.__getitem__, index)

    def __getitems__(self, indices: list[Any]) -> Any:
        together = getattr(self._probed, "__getitems__", None)
        return _fetch(together or (lambda some: [self._probed[at] for at in some]), indices)


class _Streamed(_Proxy, data.IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        samples, end = _fetch(iter, self._probed), object()
        while (sample := _fetch(next, samples, end)) is not end:
            yield sample


@dataclass(frozen=True)
class _Collate:
    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[Any, list[float]]:
        fetching = vars(_tally).pop("fetching", np.zeros(2))
        batch, collating = _timed(self.collate, samples)
        return batch, [*fetching.tolist(), *collating.tolist()]


def with_settings(loader: Any, order: Any = None, **changed: Any) -> Any:
    """A copy of the loader. `order` takes the place of its sampler, or of its batch sampler."""
    if isinstance(loader.dataset, data.IterableDataset):
        drawn = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif loader.batch_sampler is not None:
        drawn = {"batch_sampler": order or loader.batch_sampler}
    else:
        drawn = {"sampler": order or loader.sampler, "batch_size": None}
    same = (
        "dataset", "collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn",
        "multiprocessing_context", "generator", "prefetch_factor", "persistent_workers",
    )  # fmt: skip
    return data.DataLoader(**{name: getattr(loader, name) for name in same} | drawn | changed)


def probed(loader: Any) -> Any:
    """Yields each batch with four times: fetching on the clock and on a core, then collating."""
    proxy = _Streamed if isinstance(loader.dataset, data.IterableDataset) else _Indexed
    return with_settings(
        loader, dataset=proxy(loader.dataset), collate_fn=_Collate(loader.collate_fn)
    )
