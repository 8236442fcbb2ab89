"""Hugging Face datasets."""

from __future__ import annotations

from typing import Any

import datasets

from pipeline_checks.loaders.base import Loader, Structure, Suspect


def stream_suspects(stream: Any, at: int) -> list[Suspect]:
    """What a streaming dataset may be guilty of, also when it sits inside a DataLoader."""
    if not isinstance(stream, getattr(datasets, "IterableDataset", ())):
        return []
    return [
        Suspect(
            ("frozen-shuffle",),
            at,
            "A Hugging Face stream reshuffles only when set_epoch() is called.",
            "call dataset.set_epoch(epoch) before each epoch, and pass the check a function of "
            "the epoch that does the same.",
        ),
        Suspect(
            ("not-resumable/order",),
            at,
            "A stream's state does not include the rows in its shuffle buffer.",
            "shuffle before to_iterable_dataset(), so that there is no buffer.",
        ),
        Suspect(
            ("weak-shuffle",),
            at,
            "A stream is shuffled through a buffer, of 1,000 rows by default.",
            "pass a larger buffer_size to shuffle(), or shuffle before to_iterable_dataset().",
        ),
    ]


class HuggingFaceLoader(Loader):
    def describe(self) -> Structure:
        data, length = self.pipeline, self.length()
        suspects = stream_suspects(data, 0)
        if not hasattr(data, "state_dict"):
            fix = "use to_iterable_dataset(), or read it through torchdata's StatefulDataLoader."
            suspects.append(Suspect(("not-resumable",), 0, "A Dataset keeps no position.", fix))
        # After batch() every column is a list. So are tokens, but one single value settles it.
        single = datasets.Value | datasets.ClassLabel
        rows = any(isinstance(feature, single) for feature in (data.features or {}).values())
        return Structure(
            stages=(type(data).__name__,),
            suspects=tuple(suspects),
            length=length,
            finite=True if length is not None else None,
            size=length if rows else None,
            batched=False if rows else None,
            once=length is not None,
        )


def loader(pipeline: Any) -> Loader | None:
    # Users' own projects often have a module named `datasets`, so nothing is taken for granted.
    ours = hasattr(datasets, "Features") and hasattr(datasets, "IterableDatasetDict")
    kinds = (datasets.Dataset, datasets.IterableDataset) if ours else ()
    return HuggingFaceLoader(pipeline) if isinstance(pipeline, kinds) else None
