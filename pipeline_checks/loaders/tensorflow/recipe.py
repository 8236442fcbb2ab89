"""A tf.data pipeline as a source and a list of steps, which can be rearranged and built again.

Like the copy, it calls the functions that TensorFlow has already traced. It carries no ids, so it
runs as fast as the user's own code would.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pipeline_checks.loaders.tensorflow import stages
from pipeline_checks.loaders.tensorflow.private import Node
from pipeline_checks.loaders.tensorflow.stages import Chain
from pipeline_checks.loaders.tensorflow.tags import as_written, call, one_of, parallelism

Apply = Callable[[Any], Any]
_ARGUMENTS = {
    "batch": ("batch_size", "drop_remainder"),
    "repeat": ("count",),
    "take": ("count",),
    "skip": ("count",),
    "shard": ("num_shards", "index"),
    "prefetch": ("buffer_size",),
    "shuffle": ("buffer_size",),
    "cache": (),
    "unbatch": (),
    "ignore_errors": (),
}


@dataclass(frozen=True)
class Step:
    kind: str
    label: str
    apply: Apply
    node: Node | None = None
    """The user's stage that it stands for, if it is not a new one."""


def function_of(wrapper: Any) -> Callable[..., Any]:
    return as_written(lambda *parts: call(wrapper, one_of(parts, wrapper._input_structure)))


def _apply(node: Node) -> Apply | None:
    kind, stage = node.kind, node.dataset
    if len(node.inputs) != 1 or type(stage._inputs()[0]).__name__ == "_DenseToRaggedDataset":
        return None
    if kind in _ARGUMENTS:
        return lambda data: getattr(data, kind)(*(node.settings[n] for n in _ARGUMENTS[kind]))
    if kind == "map":
        return lambda data: data.map(function_of(stage._map_func), **parallelism(stage))
    if kind == "filter":
        return lambda data: data.filter(function_of(stage._predicate))
    if kind == "flat_map":
        return lambda data: data.flat_map(function_of(stage._map_func))
    if kind == "interleave":
        lengths = stage._cycle_length, stage._block_length
        return lambda data: data.interleave(
            function_of(stage._map_func), *lengths, **parallelism(stage)
        )
    if kind == "padded_batch":
        given = (
            stage._batch_size,
            stage._padded_shapes,
            stage._padding_values,
            stage._drop_remainder,
        )
        return lambda data: data.padded_batch(*given)
    return None


@dataclass(frozen=True)
class Recipe:
    source: Step
    """The last stage that cannot be rebuilt, with all before it. Its `apply` ignores its input."""
    steps: tuple[Step, ...]
    options: Any

    @classmethod
    def of(cls, chain: Chain, options: Any) -> Recipe:
        nodes, steps = list(chain.nodes), list[Step]()
        while len(nodes) > 1 and (apply := _apply(nodes[-1])):
            node = nodes.pop()
            steps.insert(0, Step(node.kind, stages.label(node), apply, node))
        last, label = nodes[-1], " > ".join(map(stages.label, nodes))
        source = Step(last.kind, label, lambda _: last.dataset, last)
        return cls(source, tuple(steps), options)

    @property
    def kinds(self) -> list[str]:
        return [step.kind for step in self.steps]

    def with_steps(self, *parts: Iterable[Step]) -> Recipe:
        return dataclasses.replace(self, steps=tuple(step for part in parts for step in part))

    def without(self, *kinds: str) -> Recipe:
        return self.with_steps(step for step in self.steps if step.kind not in kinds)

    def build(self) -> Any:
        dataset = None
        for step in (self.source, *self.steps):
            dataset = step.apply(dataset)
        assert dataset is not None
        return dataset.with_options(self.options)

    def __str__(self) -> str:
        return " > ".join(step.label for step in (self.source, *self.steps))
