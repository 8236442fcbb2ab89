"""PyTorch tensors and DataLoaders. All use of PyTorch's private attributes for reading is here."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils import rnn
from torch.utils import data

from pipeline_checks.loaders.base import Loader, Origin, Structure, Suspect, Tensor
from pipeline_checks.loaders.python import cannot_end

_DATASET, _SAMPLER, _LOADER = range(3)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def _values(leaf: Any) -> Any:
    if leaf.is_nested:
        return [_values(part) for part in leaf.unbind()]
    leaf = leaf.detach().cpu()
    if leaf.layout != torch.strided:
        leaf = leaf.to_dense()
    try:
        return leaf.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16, 8-bit floats or quantised types
        return (leaf.dequantize() if leaf.is_quantized else leaf.float()).numpy()


def tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, rnn.PackedSequence):
        leaf = rnn.pad_packed_sequence(leaf, batch_first=True)[0]
    if not isinstance(leaf, torch.Tensor):
        return None
    shape = (leaf.size(0), None) if leaf.is_nested else tuple(leaf.shape)
    kind = "gpu" if leaf.device.type in ("cuda", "mps") else leaf.device.type
    return Tensor(shape, f"{kind}:{leaf.device.index or 0}", lambda: _values(leaf))


def _private_generator(owner: Any, depth: int = 4) -> str | None:
    """The attribute path of a random generator that a dataset or its transforms keep."""
    if isinstance(owner, list | tuple):
        parts = {f"[{i}]": part for i, part in enumerate(owner[:16])}
    else:
        parts = {f".{name}": part for name, part in getattr(owner, "__dict__", {}).items()}
    for name, part in parts.items():
        if isinstance(part, _GENERATORS):
            return name
        if depth and (rest := _private_generator(part, depth - 1)):
            return name + rest
    return None


def _shut_down(iterator: Any) -> None:
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
        for worker in getattr(iterator, "_workers", ()):
            worker.join(1)


class DataLoaderLoader(Loader):
    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self._workers_are_ours = getattr(pipeline, "_iterator", None) is None
        self._iterable = isinstance(pipeline.dataset, data.IterableDataset)
        batches = pipeline.batch_sampler
        standard = batches is None or type(batches).__name__ == "BatchSampler"
        self._sampler = getattr(batches, "sampler", pipeline.sampler) if standard else batches

    def close(self, iterator: Iterator[Any]) -> None:
        if not self.pipeline.persistent_workers:
            _shut_down(iterator)

    def finish(self) -> bool:
        if not self._workers_are_ours or getattr(self.pipeline, "_iterator", None) is None:
            return False
        _shut_down(self.pipeline._iterator)
        self.pipeline._iterator = None
        return True

    def set_epoch(self, epoch: int) -> None:
        loader = self.pipeline
        parts = (loader, loader.dataset, loader.batch_sampler, self._sampler)
        for part in {id(part): part for part in parts}.values():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def _goes_over_the_dataset(self) -> bool:
        # By name, since torchdata has samplers of its own.
        plain = type(self._sampler).__name__ in ("SequentialSampler", "RandomSampler")
        return plain and not self._iterable and len(self._sampler) == len(self.pipeline.dataset)

    def _without_replacement(self) -> bool:
        return self._goes_over_the_dataset() and not getattr(self._sampler, "replacement", False)

    def _size(self) -> int | None:
        if self.pipeline.batch_sampler is None:  # an item may be a whole batch
            return None
        subset = isinstance(self._sampler, data.DistributedSampler | data.SubsetRandomSampler)
        return len(self._sampler) if subset or self._goes_over_the_dataset() else None

    def origin(self) -> Origin | None:
        dataset = self.pipeline.dataset
        whole = self._size() is not None and self._without_replacement()
        if whole and isinstance(dataset, list | np.ndarray):
            return Origin(dataset, unchanged=False)
        if type(dataset) is not data.TensorDataset or not whole:
            return None
        return Origin(dataset.tensors, self.pipeline.collate_fn is data.default_collate)

    def describe(self) -> Structure:
        loader, sampler = self.pipeline, self._sampler
        batch_size = getattr(loader.batch_sampler, "batch_size", None)
        settings = {
            "batch_size": batch_size,
            "num_workers": loader.num_workers,
            "drop_last": loader.drop_last,
            "persistent_workers": loader.persistent_workers,
        }
        shown = ", ".join(f"{name}={value}" for name, value in settings.items() if value)
        endless = cannot_end((loader.dataset if self._iterable else sampler).__iter__)
        sized = not self._iterable and self.length() is not None
        shard = isinstance(sampler, data.DistributedSampler) and batch_size is not None
        return Structure(
            stages=(
                type(loader.dataset).__name__,
                "iter()" if self._iterable else type(sampler).__name__,
                f"{type(loader).__name__}({shown})",
            ),
            suspects=(*self._order_suspects(), *self._batch_suspects(), *self._worker_suspects()),
            length=self.length(),
            finite=False if endless else sized or None,
            size=self._size(),
            total=len(loader.dataset) if shard else None,
            batch_size=batch_size,
            batched=True if loader.batch_sampler is not None else None,
            collated=loader.collate_fn is data.default_collate,
            shuffled=False if isinstance(sampler, data.SequentialSampler) else None,
            once=self._without_replacement() or isinstance(sampler, data.DistributedSampler),
            resampled=isinstance(sampler, data.WeightedRandomSampler)
            or (isinstance(sampler, data.RandomSampler) and not self._goes_over_the_dataset()),
        )

    def _order_suspects(self) -> Iterator[Suspect]:
        loader, sampler = self.pipeline, self._sampler
        name = type(sampler).__name__
        if isinstance(sampler, data.SequentialSampler) or getattr(sampler, "shuffle", 1) is False:
            cause = f"{name} gives the indices in order."
            yield Suspect(("unshuffled", "frozen-shuffle"), _SAMPLER, cause, "pass shuffle=True.")
        elif hasattr(sampler, "set_epoch"):
            yield Suspect(
                ("frozen-shuffle",),
                _SAMPLER,
                f"{name} draws a new order only when set_epoch() is called.",
                "call sampler.set_epoch(epoch) before each epoch, and pass the check a function "
                "of the epoch that does the same and returns the loader.",
            )
        if isinstance(sampler, data.DistributedSampler):
            yield Suspect(
                ("shard-overlap",),
                _SAMPLER,
                "Each rank slices a permutation made from the sampler's seed and epoch.",
                "give every rank the same seed and epoch, and its own rank.",
            )
        if isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler):
            cause = f"{name} draws a new order for each pass."
            yield Suspect(("unstable-eval",), _SAMPLER, cause, "pass shuffle=False.")
            if sampler.generator is None:
                yield Suspect(
                    ("irreproducible",),
                    _SAMPLER,
                    f"{name} draws from PyTorch's global generator.",
                    "pass generator=torch.Generator().manual_seed(...).",
                )
        if isinstance(sampler, data.WeightedRandomSampler):
            if len(sampler.weights) < len(loader.dataset):
                yield Suspect(
                    ("collapsed-sampler", "missing-samples", "duplicate-samples"),
                    _SAMPLER,
                    f"The sampler has {len(sampler.weights):,} weights for "
                    f"{len(loader.dataset):,} samples, and never draws the others.",
                    "give one weight per sample: class_weights[labels].",
                    f"the sampler can only draw the first {len(sampler.weights):,} samples.",
                )
        elif getattr(sampler, "replacement", False):
            codes = ("duplicate-samples", "missing-samples")
            cause = "The sampler draws with replacement."
            yield Suspect(codes, _SAMPLER, cause, "pass replacement=False.")
        if isinstance(sampler, Iterator):
            yield Suspect(
                ("runs-out", "empty"),
                _SAMPLER,
                "The sampler is an iterator, which the first epoch uses up.",
                "pass an object whose __iter__ starts afresh.",
            )

    def _batch_suspects(self) -> Iterator[Suspect]:
        loader, sampler = self.pipeline, self._sampler
        if not hasattr(loader, "state_dict"):
            cause = f"A {type(loader).__name__} keeps no state."
            yield Suspect(("not-resumable",), _LOADER, cause, "use torchdata's StatefulDataLoader.")
        elif isinstance(
            sampler, data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
        ):
            yield Suspect(
                ("not-resumable/order",),
                _SAMPLER,
                f"The generator of {type(sampler).__name__} is no part of the loader's state.",
                "pass shuffle=True, or a sampler with state_dict() and load_state_dict().",
            )
        if loader.drop_last:
            codes = ("missing-samples/tail", "empty")
            cause = "drop_last=True discards the last, partial batch."
            yield Suspect(codes, _LOADER, cause, "pass drop_last=False.")

    def _worker_suspects(self) -> Iterator[Suspect]:
        loader = self.pipeline
        if self._iterable and loader.num_workers > 1:
            yield Suspect(
                ("duplicate-samples/copies",),
                _DATASET,
                f"Each of the {loader.num_workers} workers runs the whole of __iter__.",
                "split the data in __iter__ by get_worker_info().id and .num_workers.",
            )
        if self._iterable and loader.persistent_workers and hasattr(loader.dataset, "set_epoch"):
            yield Suspect(
                ("frozen-shuffle",),
                _LOADER,
                "Persistent workers keep their own copy of the dataset, which set_epoch() does "
                "not reach.",
                "call set_epoch() each epoch, and keep the epoch in shared memory or pass "
                "persistent_workers=False.",
            )
        if loader.num_workers and (path := _private_generator(loader.dataset)):
            yield Suspect(
                ("frozen-augmentation/position", "frozen-augmentation", "frozen-shuffle"),
                _DATASET,
                f"Every worker starts with the same copy of the generator dataset{path}.",
                "make it anew in worker_init_fn, seeded with get_worker_info().seed.",
            )
        if hasattr(sys.modules.get("datasets"), "Features"):
            from pipeline_checks.loaders.huggingface import stream_suspects

            yield from stream_suspects(loader.dataset, _DATASET)


class SamplesLoader(Loader):
    """A map-style dataset by itself. Many do not raise IndexError, so its length is the end."""

    def open(self) -> Iterator[Any]:
        return (self.pipeline[index] for index in range(len(self.pipeline)))

    def describe(self) -> Structure:
        return Structure(length=self.length(), finite=True, size=self.length(), batched=False)


def loader(pipeline: Any) -> Loader | None:
    if isinstance(pipeline, data.DataLoader):
        return DataLoaderLoader(pipeline)
    if isinstance(pipeline, data.Dataset) and not hasattr(pipeline, "__iter__"):
        return SamplesLoader(pipeline)
    return None
