"""Grain's datasets and its DataLoader. All use of Grain's private attributes is here."""

from __future__ import annotations

import re
import sys
from typing import Any

from pipeline_checks.loaders.base import Loader, Structure, Suspect

_ONE_TO_ONE = {"source", "range", "shuffle", "window_shuffle", "map", "batch", "repeat", "prefetch"}


def _kind(dataset: Any) -> str:
    name = re.sub(r"(Map|Iter)Dataset$", "", type(dataset).__name__.lstrip("_"))
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def _same_order(at: int) -> Suspect:
    return Suspect(
        ("frozen-shuffle",),
        at,
        "Grain gives every new iterator the same order.",
        "read one repeated stream (pass steps_per_epoch= and loop='stream'), or seed each epoch's "
        "shuffle with its number.",
    )


class DatasetLoader(Loader):
    def length(self) -> int | None:
        length = super().length()
        return None if length is not None and length > sys.maxsize >> 24 else length

    def describe(self) -> Structure:
        chain = [self.pipeline]
        while chain[0].parents:
            chain.insert(0, chain[0].parents[0])
        kinds = [_kind(dataset) for dataset in chain]
        suspects = [_same_order(at) for at, kind in enumerate(kinds) if "shuffle" in kind]
        plain = _ONE_TO_ONE.issuperset(kinds)
        repeats = {at: chain[at]._num_epochs for at, kind in enumerate(kinds) if kind == "repeat"}
        suspects += [
            Suspect(("never-ends",), at, "repeat() has no end.", "pass steps_per_epoch=.")
            for at, count in repeats.items()
            if count is None
        ]
        batch = chain[kinds.index("batch")] if "batch" in kinds else None
        return Structure(
            stages=tuple(kinds),
            suspects=tuple(suspects),
            length=self.length(),
            finite=None not in repeats.values() if plain else None,
            size=len(chain[0]) if plain and hasattr(chain[0], "__len__") else None,
            passes=next(iter(repeats.values()), None) or 1,
            batch_size=getattr(batch, "_batch_size", None),
            batched=True if batch is not None else None,
            shuffled=any("shuffle" in kind for kind in kinds) if plain else None,
            once=plain,
            resampled="mixed" in kinds,
        )


class DataLoaderLoader(Loader):
    def describe(self) -> Structure:
        sampler, operations = self.pipeline._sampler, self.pipeline._operations
        names = [type(part).__name__ for part in (sampler, *operations)]
        if names[0] != "IndexSampler":
            return Structure(stages=tuple(names))
        endless = sampler._num_epochs is None
        forever = Suspect(
            ("never-ends",),
            0,
            "IndexSampler repeats for ever unless it is given num_epochs.",
            "pass num_epochs=1 to the sampler, or steps_per_epoch= to the loop.",
        )
        whole = sampler._shard_options.shard_count == 1 and not any(
            hasattr(operation, "filter") or hasattr(operation, "flat_map")
            for operation in operations
        )
        return Structure(
            stages=tuple(names),
            suspects=(*[forever] * endless, *[_same_order(0)] * sampler._shuffle),
            finite=not endless,
            size=sampler._num_records if whole else None,
            passes=sampler._num_epochs or 1,
            batched=True if "Batch" in names else None,
            shuffled=sampler._shuffle,
            once=whole,
        )


def loader(pipeline: Any) -> Loader | None:
    names = {kind.__name__ for kind in type(pipeline).__mro__ if kind.__module__[:6] == "grain."}
    if names & {"MapDataset", "IterDataset"}:
        return DatasetLoader(pipeline)
    return DataLoaderLoader(pipeline) if "DataLoader" in names else None
