"""Two copies for data that is too big to read: one of its ids alone, and one of a few samples."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from pipeline_checks.core.scope import Scope
from pipeline_checks.loaders.adapter import LeftOut
from pipeline_checks.loaders.tensorflow import private, stages
from pipeline_checks.loaders.tensorflow.private import Node
from pipeline_checks.loaders.tensorflow.stages import Chain
from pipeline_checks.loaders.tensorflow.tags import ROW, TracedCopy, as_written
from pipeline_checks.loaders.tensorflow.tracing import Builder, class_of

Dataset = tf.data.Dataset
_ONE_FOR_ONE = ("Map", "ParallelMap", "Prefetch", "CopyToDevice", "Options")
_BATCHING = ("Batch", "ParallelBatch", "PaddedBatch")
_BLIND_TO_VALUES = (
    *("Shuffle", "Cache", "Repeat", "Take", "Skip", "Shard"),
    *("AssertCardinality", "Concatenate", "DirectedInterleave"),
)
_NUMPY_TYPES = {
    *(tf.bool, tf.float16, tf.float32, tf.float64),
    *(tf.uint8, tf.uint16, tf.uint32, tf.int8, tf.int16, tf.int32, tf.int64),
}
_RECORDS_AT_ONCE = 128
_CUTS = ("take", "skip", "shard")
_CHOOSING_OPS = ("Where", "Unique", "DynamicPartition", "PyFunc", "EagerPyFunc")


class _Variant(Builder):
    """Its shuffles and caches are its own, and its ids are those of the full traced copy."""

    def __init__(self, chain: Chain, scope: Scope, with_contents: bool) -> None:
        super().__init__(chain, scope, with_contents)
        self._full = Builder(chain, scope, with_contents)
        self._copies = weakref.WeakKeyDictionary()

    def _cache_file(self, name: str) -> str:
        return ""


class IdsBuilder(_Variant):
    """Each element is `(tags, ())`. A stage that looks at values is run, with all before it."""

    def __init__(
        self, chain: Chain, scope: Scope, with_contents: bool, shared: bool = False
    ) -> None:
        super().__init__(chain, scope, with_contents)
        self._copies = scope.copies_of_ids if shared else self._copies
        self._skipped: dict[Node, None] = {}
        self._runs_functions = False

    def copy_of(self, dataset: Any) -> TracedCopy:
        """Autotuning times every element, which costs several times as much as an id does."""
        traced, options = super().copy_of(dataset), tf.data.Options()
        options.autotune.enabled = self._runs_functions
        return traced.then(traced.dataset.with_options(options))

    def build(self, dataset: Any) -> TracedCopy:
        if dataset not in self._copies:
            full = self._full.build(dataset)
            traced = self._without_values(dataset, full)
            self._runs_functions |= traced is None and not _lists_its_rows(full)
            self._copies[dataset] = traced or _stripped(full)
        return self._copies[dataset]

    def _without_values(self, dataset: Any, full: TracedCopy) -> TracedCopy | None:
        name = class_of(dataset)
        if full.origin is None or (full.is_source and name != "Options"):
            return None
        if name in _ONE_FOR_ONE:
            if name.endswith("Map"):
                self._skipped[self._node(dataset)] = None
            return self._input(dataset)
        if name in _BATCHING:
            inner = dataset._input_dataset
            traced = self._input(inner if class_of(inner) == "DenseToRagged" else dataset)
            return traced.then(traced.dataset.batch(dataset._batch_size, dataset._drop_remainder))
        if name == "Zip":
            return self._main_input(dataset)
        return self._rebuilt(dataset) if name in _BLIND_TO_VALUES else None

    def _main_input(self, dataset: Any) -> TracedCopy | None:
        """The other inputs of a `zip` only decide where it ends."""
        main, length = self._traced_input(dataset), stages.cardinality(self._node(dataset))
        others = [each for each in dataset._inputs() if each is not main]
        if length is None and any(stages.finite(self._node(each)) is not False for each in others):
            return None
        traced = self.build(main)
        is_cut = length not in (None, stages.cardinality(self._node(main)))
        return traced.then(traced.dataset.take(length)) if is_cut else traced

    def left_out(self) -> LeftOut | None:
        """After `build`. None if every function has to be run."""
        if not self._skipped:
            return None
        skipped = list(self._skipped)[::-1]
        doubtful = map(stages.label, filter(_may_drop_rows, skipped))
        return LeftOut(tuple(map(stages.label, skipped)), next(doubtful, None))


def _may_drop_rows(node: Node) -> bool:
    """A function of a batch can drop samples, unless the shape of its result rules that out."""
    if not any(each.kind in stages.BATCHING for each in stages.upstream(node)):
        return False
    before, after = (tf.nest.flatten(each.dataset.element_spec) for each in (node.inputs[0], node))
    sizes = {spec.shape[0] if spec.shape.rank else None for spec in (*before, *after)}
    is_fixed = len(sizes) == 1 and None not in sizes
    return not is_fixed and any(op.startswith(_CHOOSING_OPS) for op in node.function.ops)


def _lists_its_rows(traced: TracedCopy) -> bool:
    stores = traced.origin.stores if traced.origin and traced.is_source else ()
    return any(store.columns and store.size and not store.of_records for store in stores)


def _stripped(full: TracedCopy) -> TracedCopy:
    if not _lists_its_rows(full):
        return full.then(full.dataset.map(as_written(lambda tags, _: (tags, ()))))
    assert full.origin is not None
    # The same numbers under another structure, which costs nothing for each element.
    numbers = tf.data.experimental.to_variant(Dataset.range(full.origin.stores[0].size))
    return full.then(tf.data.experimental.from_variant(numbers, ({ROW: full.tags[ROW]}, ())))


def batches_from_store(
    ids: TracedCopy, chain: Chain, spec: Any
) -> Callable[[np.ndarray], Any] | None:
    """For a pipeline that only reorders and batches arrays: from ids to the batch that they make.

    NumPy takes a batch of rows several times quicker than tf.data slices and stacks them.
    """
    leaves, on_disk = tf.nest.flatten(spec), any(node.settings["filename"] for node in chain.nodes)
    is_plain = chain.kinds[0] == "from_tensor_slices" and chain.kinds.count("batch") == 1
    if not is_plain or on_disk or chain.find(*stages.DEVICE) or ids.origin is None:
        return None
    columns = list(ids.origin.stores[0].columns.values())
    if len(columns) != len(leaves) or any(leaf.dtype not in _NUMPY_TYPES for leaf in leaves):
        return None
    return lambda rows: tf.nest.pack_sequence_as(spec, [column(rows) for column in columns])


class SampleBuilder(_Variant):
    """Each source gives only the samples with these ids, which have passed every cut already."""

    def __init__(self, chain: Chain, scope: Scope, with_contents: bool, ids: np.ndarray) -> None:
        super().__init__(chain, scope, with_contents)
        self._ids = np.unique(ids).astype(np.int64)
        self._repeats = stages.finite(chain.nodes[-1]) is False

    def _rebuilt(self, dataset: Any) -> TracedCopy | None:
        full, node, name = self._full.build(dataset), self._node(dataset), class_of(dataset)
        if full.origin is None or len(full.origin.stores) > 1:
            raise NotImplementedError("the ids are not those of one source")
        if name == "Zip" and len({_choosing_stages(each) for each in _with_rows(node)}) > 1:
            raise NotImplementedError("the inputs of a zip would lose their pairing")
        if full.is_source and name != "Options":
            return full.then(self._chosen(full, dataset))
        is_cut = name.lower() in _CUTS or name == "AssertCardinality"
        if is_cut or (name == "Repeat" and not self._repeats):
            return self._input(dataset)
        return super()._rebuilt(dataset)

    def _chosen(self, full: TracedCopy, dataset: Any) -> Any:
        ids = self._ids
        if class_of(full.dataset) == "TensorSlice":
            arrays = private.source_arrays(full.dataset)
            return Dataset.from_tensor_slices(
                tf.nest.map_structure(lambda a: tf.gather(a, ids), arrays)
            )
        if class_of(dataset) == "Range":
            values = tf.cast(dataset._start + dataset._step * ids, dataset.element_spec.dtype)
            return Dataset.from_tensor_slices(({ROW: ids}, values))

        return _with_ids(full.dataset, ids).take(len(ids))


def _with_ids(tagged: Any, ids: np.ndarray) -> Any:
    """A function call costs more than reading a record, so records are sifted many at a time."""

    def are_chosen(rows: Any) -> Any:
        return tf.gather(ids, tf.minimum(tf.searchsorted(ids, rows), len(ids) - 1)) == rows

    def sift(tags: dict[str, Any], records: Any) -> Any:
        at = tf.where(are_chosen(tags[ROW]))[:, 0]
        return tf.nest.map_structure(lambda leaf: tf.gather(leaf, at), (tags, records))

    if tagged.element_spec[1] == tf.TensorSpec([], tf.string):
        return tagged.batch(_RECORDS_AT_ONCE).map(as_written(sift)).unbatch()
    return tagged.filter(as_written(lambda tags, _: are_chosen(tags[ROW][None])[0]))


def _with_rows(node: Node) -> list[Node]:
    """The inputs of a `zip`, without counters and random numbers."""
    return [
        each for each in node.inputs if each.kind != "range" and not stages.is_random_source(each)
    ]


def _choosing_stages(node: Node) -> frozenset[Node]:
    choosing = (*_CUTS, "filter", "flat_map", "interleave")
    return frozenset(each for each in stages.upstream(node) if each.kind in choosing)
