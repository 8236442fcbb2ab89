"""Settings of a DataLoader that cause faults, each with its explanation and fix."""

from __future__ import annotations

import dataclasses
import signal
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from pipeline_checks.core.faults import Symptom
from pipeline_checks.core.findings import Finding
from pipeline_checks.loaders.adapter import Suspect
from pipeline_checks.loaders.state import generators_in

DATASET, SAMPLER, LOADER = range(3)
"""The indices of a DataLoader's stages."""


def suspects(loader: Any, sampler: Any) -> tuple[Suspect, ...]:
    """In order of likelihood: the first that fits an observed fault is blamed."""
    rules = (_order, _draws, _batches, _workers)
    return tuple(suspect for rule in rules for suspect in rule(loader, sampler))


def _order(loader: Any, sampler: Any) -> Iterator[Suspect]:
    name = type(sampler).__name__
    if isinstance(sampler, data.SequentialSampler) or getattr(sampler, "shuffle", 1) is False:
        cause = f"{name} gives the indices in order."
        yield Suspect(("unshuffled", "frozen-shuffle"), SAMPLER, cause, "pass shuffle=True.")
    elif hasattr(sampler, "set_epoch"):
        yield Suspect(
            ("frozen-shuffle",),
            SAMPLER,
            f"{name} draws a new order only when set_epoch() is called.",
            "call sampler.set_epoch(epoch) before each epoch. A test that is given the loader "
            "needs a function of the epoch that does the same and returns it.",
        )
    if isinstance(sampler, data.DistributedSampler):
        yield Suspect(
            ("shard-overlap",),
            SAMPLER,
            "Each rank slices a permutation made from the sampler's seed and epoch.",
            "give every rank the same seed and epoch, and its own rank.",
        )
    if isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler):
        cause = f"{name} draws a new order for each pass."
        yield Suspect(("unstable-eval",), SAMPLER, cause, "pass shuffle=False.")
        if sampler.generator is None:
            yield Suspect(
                ("irreproducible",),
                SAMPLER,
                f"{name} draws from PyTorch's global generator.",
                "pass generator=torch.Generator().manual_seed(...).",
            )


def _draws(loader: Any, sampler: Any) -> Iterator[Suspect]:
    if isinstance(sampler, data.WeightedRandomSampler):
        if len(sampler.weights) < len(loader.dataset):
            yield Suspect(
                ("collapsed-sampler", "missing-samples", "duplicate-samples"),
                SAMPLER,
                f"The sampler has {len(sampler.weights):,} weights for "
                f"{len(loader.dataset):,} samples, and never draws the others.",
                "give one weight per sample: class_weights[labels].",
                f"the sampler can only draw the first {len(sampler.weights):,} samples.",
            )
    elif getattr(sampler, "replacement", False):
        codes = ("duplicate-samples", "missing-samples")
        cause = "The sampler draws with replacement."
        yield Suspect(codes, SAMPLER, cause, "pass replacement=False.")
    if isinstance(sampler, Iterator):
        yield Suspect(
            ("runs-out", "empty"),
            SAMPLER,
            "The sampler is an iterator, which the first epoch uses up.",
            "pass an object whose __iter__ starts afresh.",
        )


def _batches(loader: Any, sampler: Any) -> Iterator[Suspect]:
    if not hasattr(loader, "state_dict"):
        cause = f"A {type(loader).__name__} keeps no state."
        yield Suspect(("not-resumable",), LOADER, cause, "use torchdata's StatefulDataLoader.")
    elif isinstance(
        sampler, data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
    ):
        yield Suspect(
            (Symptom.RESUMED_IN_ANOTHER_ORDER,),
            SAMPLER,
            f"The generator of {type(sampler).__name__} is no part of the loader's state.",
            "pass shuffle=True, or a sampler with state_dict() and load_state_dict().",
        )
    if loader.drop_last:
        codes = (Symptom.LOST_TAIL, "empty")
        cause = "drop_last=True discards the last, partial batch."
        yield Suspect(codes, LOADER, cause, "pass drop_last=False.")


def _workers(loader: Any, sampler: Any) -> Iterator[Suspect]:
    iterable = isinstance(loader.dataset, data.IterableDataset)
    if iterable and loader.num_workers > 1:
        yield Suspect(
            (Symptom.WHOLE_COPIES,),
            DATASET,
            f"Each of the {loader.num_workers} workers runs the whole of __iter__.",
            "split the data in __iter__ by get_worker_info().id and .num_workers.",
        )
    if iterable and loader.persistent_workers and hasattr(loader.dataset, "set_epoch"):
        yield Suspect(
            ("frozen-shuffle",),
            LOADER,
            "Persistent workers keep their own copy of the dataset, which set_epoch() does "
            "not reach.",
            "call set_epoch() each epoch, and keep the epoch in shared memory or pass "
            "persistent_workers=False.",
        )
    if loader.num_workers and (kept := next(generators_in(loader.dataset), None)):
        yield Suspect(
            (Symptom.DRAWS_BY_POSITION, "frozen-augmentation", "frozen-shuffle"),
            DATASET,
            f"Every worker starts with the same copy of the generator dataset{kept[0]}.",
            "make it anew in worker_init_fn, seeded with get_worker_info().seed.",
        )
    yield Suspect(
        (Symptom.MOVED_APART,),
        DATASET,
        "A random transform makes a new draw each time it is called.",
        "pass the picture and its targets to one call, as tv_tensors to a v2 transform.",
    )
    if hasattr(sys.modules.get("datasets"), "Features"):
        from pipeline_checks.loaders.huggingface import dataset_suspects

        yield from dataset_suspects(loader.dataset, DATASET)


def dead_worker(fault: Finding, workers: list[Any]) -> Finding | None:
    """The error that reaches the loop may only be that of a connection which the worker held."""
    for number, worker in enumerate(workers):
        code = worker.exitcode
        if code not in (None, 0, -signal.SIGTERM):  # the loader itself ends workers with SIGTERM
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            fix = (
                "the system kills a process when memory or /dev/shm runs out, so try fewer workers "
                "or a smaller prefetch_factor; with num_workers=0, a crash shows where it is."
            )
            return dataclasses.replace(fault, cause=f"DataLoader worker {number} {how}.", fix=fix)
    return None
