"""Watches DataLoaders and PyTorch's optimizers, and the loops of Lightning and `Trainer`."""

from __future__ import annotations

import collections
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline_checks.core.patches import Patches
from pipeline_checks.loaders import adapter_for, stores, training
from pipeline_checks.loaders.models import facts_of
from pipeline_checks.loaders.origin import Trace
from pipeline_checks.watching.passes import Pass
from pipeline_checks.watching.watcher import Watcher

Original = Callable[..., Any]


@dataclass
class _Iteration:
    loader: Any
    current: Pass | None = None
    has_begun: bool = False
    indices: collections.deque[Any] = field(default_factory=collections.deque)
    """Of the batches that the workers have been asked for, and that have yet to arrive."""


class _Loaders:
    """Stand-ins for the methods of the base class of every DataLoader's iterator."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._iterations: weakref.WeakKeyDictionary[Any, _Iteration] = weakref.WeakKeyDictionary()

    def start(
        self, original: Original, iterator: Any, loader: Any, *more: Any, **named: Any
    ) -> Any:
        """For `__init__`, and for `_reset`, by which persistent workers start another pass."""
        if not self._watcher.is_busy:
            self._iterations[iterator] = _Iteration(loader)
        return original(iterator, loader, *more, **named)

    def next_index(self, original: Original, iterator: Any) -> Any:
        indices, iteration = original(iterator), self._iterations.get(iterator)
        if iteration and (iteration.current or not iteration.has_begun):
            iteration.indices.append(indices.copy() if type(indices) is list else indices)
        return indices

    def next(self, original: Original, iterator: Any) -> Any:
        watcher, iteration = self._watcher, self._iterations.get(iterator)
        if iteration and not iteration.has_begun:
            iteration.has_begun = True
            with watcher.safely():
                iteration.current = watcher.begin(_traced(iteration.loader))
        current = iteration.current if iteration else None
        if current and watcher.should_end(current):
            raise StopIteration
        try:
            with watcher.reading():
                batch = original(iterator)
        except StopIteration:
            if current:
                watcher.end(current)
            raise
        if iteration and current:
            with watcher.safely():
                watcher.add(current, batch, _trace(iteration, current))
        return batch


def _traced(loader: Any) -> Any:
    from pipeline_checks.loaders.torch.tracing import why_untraceable

    adapter = adapter_for(loader)
    adapter.tracing_note = why_untraceable(loader)
    adapter.origin = None if adapter.tracing_note else stores.origin_of(loader.dataset)
    return adapter


def _trace(iteration: _Iteration, current: Pass) -> Trace | None:
    indices = iteration.indices.popleft() if iteration.indices else None
    if (origin := current.adapter.origin) is None:
        return None
    try:
        return Trace(stores.ids_at(origin, np.array(indices, ndmin=1)))
    except (ValueError, TypeError):  # a sampler may give keys of any kind
        return None


def install(patches: Patches, watcher: Watcher) -> None:
    def loaders(module: Any) -> None:
        stand_ins, base = _Loaders(watcher), module._BaseDataLoaderIter
        patches.wrap(base, "__init__", stand_ins.start)
        patches.wrap(base, "_reset", stand_ins.start)
        patches.wrap(base, "_next_index", stand_ins.next_index)
        patches.wrap(base, "__next__", stand_ins.next)

    def made(original: Original, *args: Any, **kwargs: Any) -> Any:
        watcher.optimizers += 1
        return original(*args, **kwargs)

    def backward(original: Original, *args: Any, **kwargs: Any) -> Any:
        watcher.count_update(gradients=1)
        return original(*args, **kwargs)

    def optimizers(module: Any) -> None:
        patches.wrap(module.Optimizer, "__init__", made)
        hook = module.register_optimizer_step_post_hook(lambda *_: watcher.count_update(steps=1))
        patches.at_end(hook.remove)

    patches.when_imported("torch.utils.data.dataloader", loaders)
    patches.when_imported("torch.optim.optimizer", optimizers)
    patches.when_imported(
        "torch.autograd", lambda module: patches.wrap(module, "backward", backward)
    )
    _install_on_trainers(patches, watcher)


def _install_on_trainers(patches: Patches, watcher: Watcher) -> None:
    def running(facts: Callable[[], Any], run: Callable[[], Any]) -> Any:
        before = watcher.model
        with watcher.safely():
            watcher.model = facts()
        try:
            return run()
        finally:
            watcher.model = before

    def fit(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
        data = [given.get(name) for name in ("train_dataloaders", "val_dataloaders", "datamodule")]
        model = given["model"]
        watcher.intercept("Trainer.fit", lambda: training.of_lightning(trainer, model, *data))
        return running(lambda: facts_of(model), lambda: original(trainer, *args, **kwargs))

    def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        watcher.intercept("Trainer.train", lambda: training.of_hugging_face(trainer))
        return running(
            lambda: training.facts_of_trainer(trainer), lambda: original(trainer, *args, **kwargs)
        )

    for name in training.LIGHTNING:
        patches.when_imported(name, lambda module: patches.wrap(module.Trainer, "fit", fit))
    patches.when_imported(
        "transformers.trainer", lambda module: patches.wrap(module.Trainer, "train", train)
    )
