"""Keras `PyDataset`s, `ImageDataGenerator` flows among them, read as `model.fit` reads them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import keras

from pipeline_checks.loaders.base import Loader, Origin, Structure, Suspect


class PyDatasetLoader(Loader):
    loop = "keras"

    def open(self) -> Iterator[Any]:
        # Iterating a flow never ends, so the batches are asked for by index.
        length = self.length()
        return (self.pipeline[i] for i in (itertools.count() if length is None else range(length)))

    def before_training(self) -> None:
        self.pipeline.on_epoch_end()

    def begin_epoch(self) -> None:
        if hasattr(self.pipeline, "on_epoch_begin"):
            self.pipeline.on_epoch_begin()

    def end_epoch(self) -> None:
        self.pipeline.on_epoch_end()

    def length(self) -> int | None:
        try:
            return self.pipeline.num_batches
        except (AttributeError, NotImplementedError):
            return super().length()

    def origin(self) -> Origin | None:
        if not hasattr(self.pipeline, "image_data_generator"):
            return None
        rows = getattr(self.pipeline, "filepaths", None) or getattr(self.pipeline, "x", None)
        return None if rows is None else Origin(rows, unchanged=False)

    def describe(self) -> Structure:
        data, length = self.pipeline, self.length()
        flow = hasattr(data, "image_data_generator")
        suspects = [
            Suspect(
                ("frozen-batches",),
                0,
                "fit(shuffle=True) only changes the order in which it asks a PyDataset for "
                "batches, not what they hold.",
                "pass shuffle=True to the flow."
                if flow
                else "permute the samples in on_epoch_end().",
            )
        ]
        if flow and data.shuffle:
            cause = "A flow shuffles unless it is told not to."
            suspects.append(Suspect(("unstable-eval",), 0, cause, "pass shuffle=False."))
        return Structure(
            stages=(type(data).__name__,),
            suspects=tuple(suspects),
            length=length,
            finite=length is not None,
            size=data.n if flow else None,
            once=flow,
            permutes_batches=length is not None,
        )


def loader(pipeline: Any) -> Loader | None:
    return PyDatasetLoader(pipeline) if isinstance(pipeline, keras.utils.Sequence) else None
