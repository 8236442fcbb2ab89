"""Watches Keras' `fit`, which reads its data inside a compiled function.

Arrays, and tf.data pipelines that a copy can read without any effect, are audited when `fit` has
returned. Anything else runs Python code anyway, and is recorded as `fit` reads it.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from pipeline_checks.core.patches import Patches
from pipeline_checks.loaders import adapter_for, training
from pipeline_checks.loaders.adapter import Adapter
from pipeline_checks.loaders.training import Training
from pipeline_checks.watching.passes import Pass
from pipeline_checks.watching.watcher import TRAIN, VALIDATION, Source, Watcher

Original = Callable[..., Any]
_SIDES = (("pipeline", "x", TRAIN), ("validation", "validation_data", VALIDATION))


def _recorded(watcher: Watcher, source: Source, batches: Iterator[Any]) -> Iterator[Any]:
    current = None
    with watcher.safely():
        current = watcher.begin(adapter_for(source.pipeline), source)
    while True:
        try:
            with watcher.reading():
                batch = next(batches)
        except StopIteration:
            break
        if current:
            watcher.add(current, batch, None)
        yield batch
    if current:
        watcher.end(current)


def _tapped(watcher: Watcher, source: Source, adapter: Adapter) -> Any:
    from pipeline_checks.loaders.tensorflow.reading import with_tap

    adapter.tracing_note = "watching cannot add ids to a dataset; pc.audit can"
    current: Pass | None = None

    def see(number: int, batch: Any) -> None:
        nonlocal current
        with watcher.safely():
            current = current if number else watcher.begin(adapter, source)
            if current and current.steps == number:  # an iterator that was left may still prefetch
                watcher.add(current, batch, None)

    return with_tap(adapter.pipeline, see)


class _Fits:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def fit(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        watcher, call = self._watcher, inspect.signature(original).bind(model, *args, **kwargs)
        call.apply_defaults()
        watcher.intercept("fit", lambda: [training.of_keras(model, call.arguments)])
        seen, given = None, dict(call.arguments)
        with watcher.safely(), watcher.reading():
            seen = self._with_sources(training.of_keras(model, given), given)
            call.arguments.update(given)
        before, watcher.in_keras_fit = watcher.in_keras_fit, True
        try:
            history = original(*call.args, **call.kwargs)
        finally:
            watcher.in_keras_fit = before
        if seen is not None:
            with watcher.safely():
                watcher.after_fit(seen)
        return history

    def _with_sources(self, seen: Training, given: dict[str, Any]) -> Training:
        """Arranges for each side to be recorded if need be, and changes `given` for that."""
        for field, argument, role in _SIDES:
            pipeline = getattr(seen, field)
            if pipeline is None or (adapter := adapter_for(pipeline)).copy_is_harmless():
                continue
            source = self._watcher.declare(pipeline, role, seen.model)
            seen = dataclasses.replace(seen, **{field: source})  # type: ignore[arg-type]
            if inspect.isgenerator(pipeline):
                given[argument] = _recorded(self._watcher, source, pipeline)
            elif adapter.native:
                given[argument] = _tapped(self._watcher, source, adapter)
        return seen

    def py_dataset_pass(self, original: Original, reader: Any) -> Iterator[Any]:
        batches = original(reader)
        source = next((s for s in self._watcher.sources if s.pipeline is reader.py_dataset), None)
        return _recorded(self._watcher, source, batches) if source else batches


def install(patches: Patches, watcher: Watcher) -> None:
    fits = _Fits(watcher)
    patches.when_imported(
        "keras.src.models.model", lambda module: patches.wrap(module.Model, "fit", fits.fit)
    )
    patches.when_imported(
        "keras.src.trainers.data_adapters.py_dataset_adapter",
        lambda module: patches.wrap(module.PyDatasetAdapter, "_get_iterator", fits.py_dataset_pass),
    )
