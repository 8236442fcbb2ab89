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
        return Structure(
            stages=(type(self.pipeline).__name__,),
            suspects=tuple(stream_suspects(self.pipeline, 0)),
            length=self.length(),
            finite=True if self.length() is not None else None,
        )


def loader(pipeline: Any) -> Loader | None:
    # Users' own projects often have a module named `datasets`, so nothing is taken for granted.
    kinds = tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset"))
    ours = hasattr(datasets, "Features") and isinstance(pipeline, kinds)
    return HuggingFaceLoader(pipeline) if ours else None
