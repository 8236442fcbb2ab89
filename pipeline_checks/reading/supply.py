"""The adapter for each epoch, whether the user gave a pipeline or a function that returns one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pipeline_checks.loaders import adapter_for, is_factory, takes_epoch
from pipeline_checks.loaders.adapter import Adapter


class Supply:
    def __init__(self, pipeline: Any) -> None:
        self.factory: Callable[..., Any] | None = pipeline if is_factory(pipeline) else None
        self.adapter: Adapter | None = None if self.factory else adapter_for(pipeline)
        self._numbered = self.factory is not None and takes_epoch(self.factory)

    def build(self, epoch: int) -> Any:
        """Call the user's function for an epoch, which counts from 0."""
        assert self.factory is not None
        return self.factory(epoch) if self._numbered else self.factory()

    def is_new(self, built: Any) -> bool:
        return self.adapter is None or built is not self.adapter.pipeline

    def adopt(self, built: Any) -> Adapter:
        """The adapter for what `build` returned. The last pipeline's workers are ended."""
        if self.adapter is None or self.is_new(built):
            self.finish()
            self.adapter = adapter_for(built, self.factory)
        return self.adapter

    def finish(self) -> bool:
        return self.adapter is not None and self.adapter.finish()
