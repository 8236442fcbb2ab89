"""A tf.data pipeline as a chain of stages, and what that chain says about one pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from pipeline_checks.loaders.base import Origin
from pipeline_checks.loaders.tensorflow import functions, private
from pipeline_checks.loaders.tensorflow.private import Node

BATCHING = {"batch", "padded_batch", "rebatch", "group_by_window", "dense_to_sparse_batch"}
DEVICE = {"prefetch_to_device", "copy_to_device"}
SHUFFLING = {"shuffle", "shuffle_and_repeat"}
FILES = {"TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset", "CsvDataset"}
# These give each element once per pass and change none.
REORDERING = {"cache", "prefetch", "repeat", *SHUFFLING, *DEVICE}
_ARRAYS = {"from_tensor_slices", "from_tensors", "range"}
_LONGEST_RANGE = 10**7
_NO_DATA = {"random", "dataset"}


def cardinality(node: Node) -> int | None:
    count = int(node.dataset.cardinality())
    return count if count >= 0 else None


def upstream(node: Node) -> Iterator[Node]:
    """`node` and every stage that feeds it, on any branch."""
    seen, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.inputs
            yield node


def reshuffles(node: Node) -> bool:
    return node.kind in SHUFFLING and node.settings["reshuffle_each_iteration"] is not False


def shuffles_inside(node: Node) -> bool:
    return any("Shuffle" in op and "Dataset" in op for op in node.function.ops)


def parallel(node: Node) -> bool:
    return node.settings["num_parallel_calls"] not in (None, 1)


def repeats_for_ever(node: Node) -> bool:
    return node.kind in ("repeat", "shuffle_and_repeat") and node.settings["count"] < 0


def label(node: Node) -> str:
    kind, given = node.kind, node.settings
    if not node.inputs or kind in FILES:
        return kind
    arguments = {
        "shuffle": [given["buffer_size"]],
        "shard": [given["num_shards"], given["index"]],
        "repeat": [] if repeats_for_ever(node) else [given["count"]],
    }.get(kind, [given["count"], given["batch_size"], given["target_device"]])
    words = [functions.name(node.function), *arguments]
    if given["drop_remainder"] and kind in BATCHING:
        words.append("drop_remainder=True")
    if given["reshuffle_each_iteration"] is False:
        words.append("reshuffle_each_iteration=False")
    return f"{kind}({', '.join(str(word) for word in words if word not in (None, ''))})"


def finite(node: Node) -> bool | None:
    count = int(node.dataset.cardinality())
    if count != tf.data.UNKNOWN_CARDINALITY:
        return count >= 0
    inputs = [finite(each) for each in node.inputs]
    if repeats_for_ever(node):
        return False
    if node.kind == "take" and node.settings["count"] >= 0:
        return True
    if node.kind == "zip":
        return True if True in inputs else None if None in inputs else False
    if node.kind == "sample_from_datasets":
        *data, selector = inputs
        if all(data) or selector:
            return True
        return False if selector is False and all(each is False for each in data) else None
    if not inputs:
        return node.kind in FILES or None
    if False in inputs:
        return None if node.kind == "take_while" else False
    inner = {"RepeatDataset", "ShuffleAndRepeatDataset", "GeneratorDataset", "RandomDataset"}
    captured = node.kind in ("flat_map", "interleave") and not any(
        "Dataset" in op for op in node.function.ops
    )
    return None if None in inputs or inner & node.function.ops or captured else True


class Chain:
    """The stages from the source to the output. At a zip it follows the first input with data."""

    def __init__(self, dataset: Any) -> None:
        self.nodes = [private.graph_of(dataset)]
        while inputs := self.nodes[0].inputs:
            data = [each for each in inputs if not {n.kind for n in upstream(each)} & _NO_DATA]
            self.nodes.insert(0, (data or inputs)[0])
        self.kinds = [node.kind for node in self.nodes]
        self.last_batch = next(reversed(self.find(*BATCHING)), None)
        if self.last_batch is not None and "unbatch" in self.kinds[self.last_batch :]:
            self.last_batch = None

    def find(self, *kinds: str) -> list[int]:
        return [at for at, kind in enumerate(self.kinds) if kind in kinds]

    def size(self) -> int | None:
        """The samples that enter the last batching stage, before any repeat."""
        end = len(self.nodes) if self.last_batch is None else self.last_batch
        if not {"map", *REORDERING}.issuperset(self.kinds[end + 1 :]):
            return None
        if self.last_batch is None or self.kinds[end] == "rebatch":
            return None
        if self.kinds[end] == "group_by_window" and "PaddedBatchDatasetV2" not in (
            self.nodes[end].function.ops
        ):
            return None
        repeat = next((at for at in self.find("repeat", "shuffle_and_repeat") if at < end), end)
        if not {"map", "zip", *REORDERING}.issuperset(self.kinds[repeat:end]):
            return None
        if "zip" in self.kinds[repeat:end] and finite(self.nodes[end - 1]):
            repeat = end  # the other input ends it
        return cardinality(self.nodes[repeat - 1])

    def passes(self) -> int:
        counts = [self.nodes[at].settings["count"] for at in self.find("repeat")]
        return max([1, *counts])

    def once(self) -> bool:
        harmless = {"map", "filter", "take", "skip", "shard", "unbatch", "ignore_errors", "zip"}
        harmless |= {*_ARRAYS, *FILES, *BATCHING, *REORDERING}

        def reads_files(node: Node) -> bool:
            return any(op.startswith(tuple(FILES)) for op in node.function.ops)

        return all(node.kind in harmless or reads_files(node) for node in self.nodes)

    def origin(self) -> Origin | None:
        """The source's rows, if each of them becomes one sample."""
        whole = {"map", "zip", "batch", "padded_batch", *REORDERING}
        cuts = self.find("take", "skip")
        before = self.kinds[1 : max(cuts, default=0)]
        if not {"map", "zip", "cache", "take", "skip"}.issuperset(before):
            return None
        if not whole.issuperset(self.kinds[max(cuts, default=0) + 1 :]):
            return None
        if len(self.find(*BATCHING)) > 1:
            return None
        if self.kinds[0] == "range" and (cardinality(self.nodes[0]) or 0) <= _LONGEST_RANGE:
            arrays: Any = private.source_range(self.nodes[0].dataset)
        elif self.kinds[0] == "from_tensor_slices":
            arrays = private.source_arrays(self.nodes[0].dataset)
        else:
            return None
        rows = range(cardinality(self.nodes[0]) or 0)
        for at in cuts:
            count = self.nodes[at].settings["count"]
            count = len(rows) if count < 0 else count
            rows = rows[:count] if self.kinds[at] == "take" else rows[count:]
        part, joined = slice(rows.start, rows.stop) if cuts else None, "zip" in self.kinds
        return Origin(arrays, not joined and "map" not in self.kinds, part, joined)

    def shuffled(self, trust_functions: bool = False) -> bool | None:
        """A function that draws random numbers, or calls Python, could be picking the samples."""
        nodes = list(upstream(self.nodes[-1]))
        if any(n.kind in SHUFFLING or shuffles_inside(n) or n.kind == "random" for n in nodes):
            return True
        known = all(n.inputs or n.kind in _ARRAYS | FILES for n in nodes)
        opaque = any(
            functions.calls_python(n.function) or functions.draws(n.function) for n in nodes
        )
        return False if known and (trust_functions or not opaque) else None
