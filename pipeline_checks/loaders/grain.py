"""Grain's datasets and its DataLoader. All use of Grain's private attributes is here."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from pipeline_checks.loaders.base import Loader, Structure, Suspect

_ONE_TO_ONE = {
    "source", "range", "shuffle", "window_shuffle", "map", "map_with_index", "random_map", "batch",
    "repeat", "prefetch", "thread_prefetch", "process_prefetch", "with_seed", "with_options",
}  # fmt: skip
# Grain gives an endless dataset the length sys.maxsize, and later stages divide that.
_ENDLESS = sys.maxsize >> 24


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
        return None if length is not None and length > _ENDLESS else length

    def describe(self) -> Structure:
        chain = [self.pipeline]
        while chain[0].parents:
            chain.insert(0, chain[0].parents[0])
        kinds = [_kind(dataset) for dataset in chain]
        shuffles = [at for at, kind in enumerate(kinds) if "shuffle" in kind]
        repeats = {at: chain[at]._num_epochs for at, kind in enumerate(kinds) if kind == "repeat"}
        endless = [at for at, count in repeats.items() if count is None]
        batch_size = chain[kinds.index("batch")]._batch_size if "batch" in kinds else None
        # A shard is a slice, and its samples are those of the slice.
        start = max((at for at, kind in enumerate(kinds) if kind == "slice"), default=0)
        plain = {"slice", *_ONE_TO_ONE}.issuperset(kinds)
        whole = plain and not {"repeat", "batch"} & set(kinds[:start])
        finite = True if plain and not endless else None
        if endless and {"filter", *_ONE_TO_ONE}.issuperset(kinds[endless[-1] :]):
            finite = False
        cause, fix = "repeat() has no end.", "pass steps_per_epoch=."
        return Structure(
            stages=tuple(kinds),
            suspects=(
                *map(_same_order, shuffles),
                *(Suspect(("never-ends",), at, cause, fix) for at in endless),
            ),
            length=self.length(),
            finite=finite,
            # Without a batch stage, an element of the source may be a whole batch.
            size=len(chain[start]) if whole and batch_size else None,
            passes=math.prod(filter(None, repeats.values())),
            batch_size=batch_size,
            batched=True if batch_size else None,
            shuffled=bool(shuffles) if plain else None,
            once=whole,
            resampled="mixed" in kinds,
        )


class DataLoaderLoader(Loader):
    def close(self, iterator: Iterator[Any]) -> None:
        # Only the iterator inside can be closed; otherwise its workers last until it is collected.
        super().close(getattr(iterator, "_iterator", iterator))

    def describe(self) -> Structure:
        sampler, operations = self.pipeline._sampler, self.pipeline._operations
        names = tuple(type(part).__name__ for part in (sampler, *operations))
        if names[0] != "IndexSampler":
            return Structure(stages=names)
        endless = sampler._num_epochs is None
        forever = Suspect(
            ("never-ends",),
            0,
            "IndexSampler repeats for ever unless it is given num_epochs.",
            "pass num_epochs=1 to the sampler, or steps_per_epoch= to the loop.",
        )
        batch = next((each for each in operations if hasattr(each, "batch_size")), None)
        whole = sampler._shard_options.shard_count == 1 and not any(
            hasattr(operation, "filter") or hasattr(operation, "flat_map")
            for operation in operations
        )
        return Structure(
            stages=names,
            suspects=(*[forever] * endless, *[_same_order(0)] * sampler._shuffle),
            finite=not endless,
            size=sampler._num_records if whole and batch else None,
            passes=sampler._num_epochs or 1,
            batch_size=batch.batch_size if batch else None,
            batched=True if batch else None,
            shuffled=sampler._shuffle,
            once=whole,
        )


def loader(pipeline: Any) -> Loader | None:
    names = {kind.__name__ for kind in type(pipeline).__mro__ if kind.__module__[:6] == "grain."}
    if names & {"MapDataset", "IterDataset"}:
        return DatasetLoader(pipeline)
    return DataLoaderLoader(pipeline) if "DataLoader" in names else None
