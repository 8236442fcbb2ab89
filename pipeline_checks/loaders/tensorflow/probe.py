"""Runs the map stages of a tf.data pipeline on a few elements."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from pipeline_checks.core import scope
from pipeline_checks.loaders.probe import SAMPLES, Batcher, Leaves, Probe, Stage
from pipeline_checks.loaders.tensorflow import functions, stages, tags, tracing
from pipeline_checks.loaders.tensorflow.stages import Chain

_LEAVE_ELEMENTS_ALONE = ("shuffle", "cache", "prefetch", "repeat", "take", "skip", "shard")


class DatasetProbe(Probe):
    def __init__(self, chain: Chain) -> None:
        self._chain = chain

    def _stage(self, at: int) -> Stage:
        nodes = self._chain.nodes
        return Stage(tuple(map(stages.label, nodes)), at, functions.where(nodes[at].function))

    def _is_batched(self, at: int) -> bool:
        earlier = [
            kind for kind in self._chain.kinds[: at + 1] if kind in (*stages.BATCHING, "unbatch")
        ]
        return bool(earlier) and earlier[-1] != "unbatch"

    def _elements(self) -> Iterator[tuple[int, list[Any], list[Any]]]:
        """Each stage's index, with some elements as they go in and as they come out."""
        elements: list[Any] = []
        for at, node in enumerate(self._chain.nodes):
            before = elements
            if node.kind == "map" and elements:
                elements = [tags.call(node.dataset._map_func, each) for each in elements]
            elif node.kind in _LEAVE_ELEMENTS_ALONE and elements:
                continue
            else:
                with scope.entered() as now:
                    tagged = tracing.copy_up_to(node.dataset, self._chain, now).dataset
                elements = [each for _, each in tagged.take(2 if self._is_batched(at) else SAMPLES)]
            yield at, before, elements

    def outputs(self) -> Iterator[tuple[Stage, Leaves]]:
        for at, _, elements in self._elements():
            leaves = [
                [part.numpy() for part in parts]
                for parts in zip(*map(tf.nest.flatten, elements))
                if isinstance(parts[0], tf.Tensor) and parts[0].dtype != tf.string
            ]
            if self._is_batched(at):
                leaves = [[row for part in leaf for row in part] for leaf in leaves if leaf[0].ndim]
            yield self._stage(at), leaves

    def batch_stages(self) -> Iterator[tuple[Stage, int, Batcher]]:
        wanted = [at for at in self._chain.find("map") if self._is_batched(at)]
        for at, before, _ in self._elements() if wanted else ():
            if at in wanted and before:
                size = int(tf.nest.flatten(before[0])[0].shape[0])
                function = self._chain.nodes[at].dataset._map_func
                yield self._stage(at), size, functools.partial(_apply, function, before[0])


def _apply(function: Any, batch: Any, rows: list[int]) -> Any:
    return tags.call(function, tf.nest.map_structure(lambda leaf: tf.gather(leaf, rows), batch))
