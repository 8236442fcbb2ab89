"""Watches Python loops over tf.data, and the gradients and optimizers that tell of training."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline_checks.core.patches import Patches
from pipeline_checks.core.scope import Scope
from pipeline_checks.loaders import adapter_for
from pipeline_checks.watching.passes import Pass
from pipeline_checks.watching.watcher import Watcher

Original = Callable[..., Any]
_OPTIMIZERS = "keras.src.optimizers.base_optimizer"


@dataclass
class _Iteration:
    dataset: Any
    has_begun: bool = False
    current: Pass | None = None
    traced: Any = None
    """The iterator that is read in place of the user's, where that is allowed."""


class _Optimizers:
    """A step inside `tf.function` runs no Python, but it advances the optimizer's counter."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._at_start: dict[int, tuple[Any, int]] = {}
        self._has_searched = False
        watcher.step_counters.append(self._steps)

    def _steps(self) -> int:
        return sum(int(each.iterations) - start for each, start in self._at_start.values())

    def _add(self, optimizer: Any) -> None:
        self._at_start.setdefault(id(optimizer), (optimizer, int(optimizer.iterations)))

    def made(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._watcher.optimizers += 1
        self._at_start[id(optimizer)] = optimizer, 0

    def find_earlier_ones(self) -> None:
        """A notebook makes its optimizer in an earlier cell."""
        if not (self._has_searched or self._at_start) and (module := sys.modules.get(_OPTIMIZERS)):
            self._has_searched, kind = True, module.BaseOptimizer
            kinds = {each for each in set(map(type, gc.get_objects())) if issubclass(each, kind)}
            for each in gc.get_objects() if kinds else ():
                if type(each) in kinds:
                    self._add(each)


class _Datasets:
    """Stand-ins for the methods of tf.data's iterator."""

    def __init__(self, watcher: Watcher, optimizers: _Optimizers) -> None:
        self._watcher, self._optimizers = watcher, optimizers
        self._iterations: weakref.WeakKeyDictionary[Any, _Iteration] = weakref.WeakKeyDictionary()
        self._scope = Scope(contextlib.ExitStack())

    def close(self) -> None:
        self._scope.cleanup.close()

    def create(self, original: Original, iterator: Any, dataset: Any) -> None:
        original(iterator, dataset)
        if not self._watcher.is_busy:
            self._iterations[iterator] = _Iteration(dataset)

    def _begin(self, iteration: _Iteration) -> None:
        adapter = adapter_for(iteration.dataset)
        adapter.tracing_note = "watching cannot add ids to a dataset; pc.audit can"
        if self._watcher.serves_copies:
            with contextlib.suppress(Exception):  # then the loop reads its own
                adapter.use_traced_copy(self._scope, with_contents=True)
        else:
            self._optimizers.find_earlier_ones()
        iteration.current = self._watcher.begin(adapter)
        if iteration.current and self._watcher.serves_copies:
            iteration.traced = adapter.open()

    def next(self, original: Original, iterator: Any) -> Any:
        watcher, tf = self._watcher, sys.modules["tensorflow"]
        iteration = self._iterations.get(iterator) if tf.executing_eagerly() else None
        if iteration and not iteration.has_begun:
            iteration.has_begun = True
            with watcher.safely(), watcher.reading():
                self._begin(iteration)
        if iteration is None or (current := iteration.current) is None:
            return original(iterator)
        if watcher.should_end(current):
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        try:
            item = original(iterator if iteration.traced is None else iteration.traced)
        except tf.errors.OutOfRangeError:
            watcher.end(current)
            raise
        batch, trace = current.adapter.unpack(item)
        watcher.add(current, batch, trace)
        return batch


def install(patches: Patches, watcher: Watcher) -> None:
    optimizers = _Optimizers(watcher)

    def datasets(module: Any) -> None:
        stand_ins = _Datasets(watcher, optimizers)
        patches.at_end(stand_ins.close)
        patches.wrap(module.OwnedIterator, "_create_iterator", stand_ins.create)
        patches.wrap(module.OwnedIterator, "_next_internal", stand_ins.next)

    def gradient(original: Original, *args: Any, **kwargs: Any) -> Any:
        watcher.count_update(gradients=1)
        return original(*args, **kwargs)

    patches.when_imported("tensorflow.python.data.ops.iterator_ops", datasets)
    patches.when_imported(
        "tensorflow.python.eager.backprop",
        lambda module: patches.wrap(module.GradientTape, "gradient", gradient),
    )
    patches.when_imported(
        _OPTIMIZERS, lambda module: patches.wrap(module.BaseOptimizer, "__init__", optimizers.made)
    )
