"""Rebuilds a tf.data pipeline so that each element carries its ids.

The copy has its own shuffles and caches, with the original's settings and seeds. It calls the
functions that TensorFlow has already traced. Tracing them again would draw new NumPy random numbers
and read closures anew, which would hide those faults. A stage that cannot be rebuilt is read as it
is, and serves as a new source.

This relies on TensorFlow's private attributes. If it fails, the original is read.
"""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import nest as data_nest, structure

from pipeline_checks.core.scope import Scope
from pipeline_checks.loaders import state
from pipeline_checks.loaders.origin import MOST_FILES, MOST_STORES, ROW_BITS, Origin, Pairing, Store
from pipeline_checks.loaders.tensorflow import functions, pairings, private, stages
from pipeline_checks.loaders.tensorflow.private import Node
from pipeline_checks.loaders.tensorflow.stages import Chain
from pipeline_checks.loaders.tensorflow.tags import (
    LOST,
    ROW,
    STORED,
    ZIPPED,
    TracedCopy,
    as_written,
    call,
    columns_of,
    counting,
    one_of,
    one_tag_per_row,
    parallelism,
    range_column,
    renumbering,
    untagged,
    with_fingerprints,
)

Dataset = tf.data.Dataset


def copy_up_to(dataset: Any, chain: Chain, scope: Scope) -> TracedCopy:
    """The traced copy of one of the chain's stages, whose elements need not be batches."""
    return Builder(chain, scope, with_contents=False).build(dataset)


def class_of(dataset: Any) -> str:
    """`Map` for a `_MapDataset`."""
    return type(dataset).__name__.strip("_").removesuffix("Dataset")


class Builder:
    def __init__(self, chain: Chain, scope: Scope, with_contents: bool) -> None:
        self._chain, self._scope, self._with_contents = chain, scope, with_contents
        self._copies = scope.copies

    def copy_of(self, dataset: Any) -> TracedCopy:
        """The traced copy of the whole pipeline."""
        traced, options = self.build(dataset), dataset.options()
        ranks = {tag.shape.rank for tag in traced.tags.values()}
        if self._chain.last_batch is not None and ranks - {1}:
            note = traced.note or "the samples are batched before they can be numbered"
            traced = TracedCopy(
                traced.dataset.map(as_written(lambda _, element: ({}, element))), note=note
            )
        is_plain = options == tf.data.Options()
        return traced if is_plain else traced.then(traced.dataset.with_options(options))

    def _node(self, dataset: Any) -> Node:
        return private.graph_of(dataset, self._chain.by_dataset)

    def build(self, dataset: Any) -> TracedCopy:
        if (known := self._copies.get(dataset)) is not None:
            return known
        inner = vars(dataset).get("_dataset", vars(dataset).get("_impl"))
        if isinstance(inner, Dataset):  # a wrapper, such as TFRecordDataset
            return self.build(inner)
        for wrapper in dataset._functions():
            self._restore_seeds(wrapper)
        with tf.device(dataset._variant_tensor.device):
            traced = self._rebuilt(dataset) or self._as_source(dataset)
        if not structure.are_compatible(traced.dataset.element_spec[1], dataset.element_spec):
            raise ValueError("the traced copy's elements differ from the original's")
        self._copies[dataset] = traced
        return traced

    def _rebuilt(self, dataset: Any) -> TracedCopy | None:
        rebuild = _REBUILDERS.get(class_of(dataset))
        return rebuild(self, dataset) if rebuild else None

    def _restore_seeds(self, wrapper: Any) -> None:
        """Keras' random layers and `tf.random.Generator` keep their state in integer variables."""
        for variable in wrapper.function.variables:
            if variable.dtype.is_integer and state.is_new(self._scope, variable):
                self._scope.cleanup.callback(variable.assign, variable.numpy())

    def _input(self, dataset: Any) -> TracedCopy:
        return self.build(dataset._input_dataset)

    def _as_source(self, dataset: Any, rebuilt: Any = None) -> TracedCopy:
        """Number the elements of a stage that ids cannot pass, or else fingerprint them."""
        node = self._node(dataset)
        if rebuilt is None:  # a new handle, which does not keep `dataset` alive as a key does
            variant = tf.data.experimental.to_variant(dataset)
            rebuilt = tf.data.experimental.from_variant(variant, dataset.element_spec)
        if stages.has_fixed_order(node):
            columns = {"index": range_column(dataset)} if node.kind == "range" else {}
            shuffled = any(each.kind in stages.SHUFFLING for each in stages.upstream(node))
            store = Store(stages.cardinality(node), columns, reordered=shuffled)
            tagged, wanted = counting(rebuilt), self._with_contents and node.kind != "range"
            tagged = with_fingerprints(tagged) if wanted else tagged
            return TracedCopy(tagged, Origin([store]), is_source=True)
        tagged = rebuilt.map(as_written(lambda *parts: ({}, one_of(parts, rebuilt.element_spec))))
        tagged = with_fingerprints(tagged) if "map" in self._chain.kinds else tagged
        return TracedCopy(tagged, note=f"tracing cannot pass {stages.label(node)}")

    def slices(self, dataset: Any, arrays: Any = None) -> TracedCopy | None:
        if arrays is None:
            if any(type(s) is not tf.TensorSpec for s in tf.nest.flatten(dataset.element_spec)):
                return None
            arrays = private.source_arrays(dataset)
        size = len(tf.nest.flatten(arrays)[0])
        # Each split may number its own rows, and fetch them from arrays of its own.
        indices = all(leaf.dtype.is_integer and leaf.ndim == 1 for leaf in tf.nest.flatten(arrays))
        owner = None if indices else dataset._variant_tensor
        store = Store(
            size, columns_of(arrays), owner, reordered=self._node(dataset).kind == "shuffle"
        )
        tags = {ROW: tf.range(size, dtype=tf.int64)}
        return TracedCopy(
            Dataset.from_tensor_slices((tags, arrays)), Origin([store]), is_source=True
        )

    def same_stage(self, dataset: Any) -> TracedCopy:
        """The stages that treat every element alike."""
        traced, node = self._input(dataset), self._node(dataset)
        given = (getattr(dataset, name) for name in _ARGUMENTS[node.kind])
        return traced.then(getattr(traced.dataset, node.kind)(*given, **parallelism(dataset)))

    def prefetch(self, dataset: Any) -> TracedCopy:
        traced = self._input(dataset)
        return traced.then(traced.dataset.prefetch(int(dataset._buffer_size)))

    def copy_to_device(self, dataset: Any) -> TracedCopy:
        traced = self._input(dataset)
        copy = tf.data.experimental.copy_to_device(
            dataset._target_device, dataset._source_device_string
        )
        return traced.then(traced.dataset.apply(copy))

    def assert_cardinality(self, dataset: Any) -> TracedCopy:
        traced = self._input(dataset)
        expected = tf.data.experimental.assert_cardinality(dataset._expected_cardinality)
        return traced.then(traced.dataset.apply(expected))

    def shuffle(self, dataset: Any) -> TracedCopy | None:
        node = self._node(dataset)
        unseeded = (node.settings["seed"], node.settings["seed2"]) == (0, 0)
        if unseeded and stages.has_fixed_order(node):
            # Only the original knows the order that it drew, and reading it advances nothing.
            return self._listed(dataset, node)
        traced = self._input(dataset)
        spec = traced.dataset.element_spec
        variant = tf.raw_ops.ShuffleDatasetV3(  # shuffle() would mix the global seed in again
            input_dataset=tf.data.experimental.to_variant(traced.dataset),
            buffer_size=dataset._buffer_size,
            seed=dataset._seed,
            seed2=dataset._seed2,
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            reshuffle_each_iteration=stages.reshuffles(node),
            output_types=structure.get_flat_tensor_types(spec),
            output_shapes=structure.get_flat_tensor_shapes(spec),
        )
        return traced.then(tf.data.experimental.from_variant(variant, spec))

    def _listed(self, dataset: Any, node: Node) -> TracedCopy | None:
        """A shuffled list of file names as a new list, so that the samples keep their names."""
        size, leaves = stages.cardinality(node), tf.nest.flatten(dataset.element_spec)
        plain = all(
            each.kind in ("from_tensor_slices", "shuffle") for each in stages.upstream(node)
        )
        if not (size and plain and all(leaf.shape.rank == 0 for leaf in leaves)):
            return None
        return self.slices(dataset, dataset.batch(size).get_single_element())

    def cache(self, dataset: Any) -> TracedCopy | None:
        name, node = os.fsdecode(dataset._filename.numpy()), self._node(dataset)
        if name and _only_the_original_shows(name):
            return None
        cuts = [each for each in self._chain.nodes if each.kind in ("take", "skip", "shard")]
        if any(node in stages.upstream(cut) for cut in cuts) and not stages.has_fixed_order(node):
            return None  # the split is whatever this very cache holds
        traced = self._input(dataset)
        return traced.then(traced.dataset.cache(self._cache_file(name)))

    def snapshot(self, dataset: Any) -> TracedCopy:
        """It is a cache in a folder. Finished snapshots there are read, but none is written."""
        path = os.fsdecode(
            tf.get_static_value(dataset._path) if tf.is_tensor(dataset._path) else dataset._path
        )
        if not (finished := tf.io.gfile.glob(os.path.join(path, "*", "snapshot.metadata"))):
            traced = self._input(dataset)
            return traced.then(traced.dataset.cache(self._cache_file(path)))
        folder = self._temporary_folder()
        for each in map(os.path.dirname, finished):
            tf.io.gfile.makedirs(own := os.path.join(folder, os.path.basename(each)))
            tf.io.gfile.copy(f"{each}/snapshot.metadata", f"{own}/snapshot.metadata")
            for name in set(os.listdir(each)) - {"snapshot.metadata"}:
                os.symlink(os.path.abspath(os.path.join(each, name)), os.path.join(own, name))
        reader, sharder = dataset._reader_func.function, dataset._shard_func.function
        variant = tf.raw_ops.SnapshotDatasetV2(
            input_dataset=tf.data.experimental.to_variant(dataset._input_dataset),
            path=folder,
            reader_func_other_args=reader.captured_inputs,
            shard_func_other_args=sharder.captured_inputs,
            compression=dataset._compression,
            reader_func=reader,
            shard_func=sharder,
            **dataset._common_args,
        )
        return self._as_source(
            dataset, tf.data.experimental.from_variant(variant, dataset.element_spec)
        )

    def _temporary_folder(self) -> str:
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        return self._scope.cleanup.enter_context(folder)

    def _cache_file(self, name: str) -> str:
        if name and name not in self._scope.cache_files:
            self._scope.cache_files[name] = f"{self._temporary_folder()}/cache"
        return self._scope.cache_files.get(name, "")

    def map(self, dataset: Any) -> TracedCopy:
        traced = self._input(dataset)
        function = as_written(lambda tags, element: (tags, call(dataset._map_func, element)))
        return traced.then(traced.dataset.map(function, **parallelism(dataset)))

    def filter(self, dataset: Any) -> TracedCopy:
        traced, kind = self._input(dataset), self._node(dataset).kind
        function = as_written(lambda _, element: call(dataset._predicate, element))
        return traced.then(getattr(traced.dataset, kind)(function))

    def batch(self, dataset: Any) -> TracedCopy:
        inner = dataset._input_dataset
        if class_of(inner) != "DenseToRagged":
            return self.same_stage(dataset)
        traced = self._input(inner)
        ragged = [s for s in tf.nest.flatten(inner.element_spec) if hasattr(s, "row_splits_dtype")]
        splits = ragged[0].row_splits_dtype if ragged else tf.int64
        size, drop = dataset._batch_size, dataset._drop_remainder
        return traced.then(traced.dataset.ragged_batch(size, drop, splits))

    def padded_batch(self, dataset: Any) -> TracedCopy:
        traced = self._input(dataset)
        shapes = {name: tag.shape for name, tag in traced.tags.items()}, dataset._padded_shapes
        values = dict.fromkeys(traced.tags, tf.constant(LOST, tf.int64)), dataset._padding_values
        size, drop = dataset._batch_size, dataset._drop_remainder
        return traced.then(traced.dataset.padded_batch(size, shapes, values, drop))

    def unbatch(self, dataset: Any) -> TracedCopy:
        """`unbatch` and `rebatch`, which TensorFlow precedes with two stages of its own."""
        inner = dataset._input_dataset
        if class_of(inner) == "Restructured":
            inner = inner._input_dataset._input_dataset
        traced = self.build(inner)

        def apply(batches: Any) -> Any:
            if not hasattr(dataset, "_batch_sizes"):
                return batches.unbatch()
            return batches.rebatch(dataset._batch_sizes, dataset._drop_remainder)

        if traced.tags and all(tag.shape.rank == 1 for tag in traced.tags.values()):
            return traced.then(apply(traced.dataset.map(as_written(one_tag_per_row))))
        return self._as_source(dataset, apply(untagged(traced.dataset)))

    def buckets(self, dataset: Any) -> TracedCopy | None:
        """`bucket_by_sequence_length`, which makes one batch of each window."""
        if not dataset._reduce_func._func.__module__.startswith("tensorflow."):
            return None
        traced = self._input(dataset)

        def size(key: Any) -> Any:
            return call(dataset._window_size_func, key)

        def reduce(key: Any, window: Any) -> Any:
            tags = window.map(as_written(lambda tags, _: tags)).batch(size(key))
            return Dataset.zip((tags, call(dataset._reduce_func, key, untagged(window))))

        key = as_written(lambda _, element: call(dataset._key_func, element))
        return traced.then(
            traced.dataset.group_by_window(key, as_written(reduce), None, as_written(size))
        )

    def expand(self, dataset: Any) -> TracedCopy:
        """`flat_map` and `interleave`. A record's id is its file and its position there."""
        traced, node = self._input(dataset), self._node(dataset)
        stores = traced.origin.stores if traced.origin else []
        files = len(stores) == 1 and not stores[0].of_records and traced.tags[ROW].shape.rank == 0
        files = files and (stores[0].size or MOST_FILES) < MOST_FILES
        if not (files and functions.is_repeatable(node.function)):
            inner = as_written(lambda _, element: call(dataset._map_func, element))
            return self._as_source(dataset, _expanded(traced.dataset, dataset, inner))

        def records(tags: Any, element: Any) -> Any:
            return counting(call(dataset._map_func, element), tags[ROW] * (1 << ROW_BITS))

        expanded = _expanded(traced.dataset, dataset, as_written(records))
        origin = Origin([dataclasses.replace(stores[0], of_records=True, owner=None)])
        expanded = with_fingerprints(expanded) if self._with_contents else expanded
        return TracedCopy(expanded, origin, is_source=True)

    def _traced_input(self, dataset: Any) -> Any:
        """`enumerate` zips a counter with the data, and ids must follow the data."""
        data = [each for each in dataset._inputs() if not stages.is_random_source(self._node(each))]
        return min(data, key=lambda each: self._node(each).kind == "range")

    def zip(self, dataset: Any) -> TracedCopy:
        inputs = dataset._inputs()
        has_data = [not stages.is_random_source(self._node(each)) for each in inputs]
        copies = {n: self.build(each) for n, each in enumerate(inputs) if has_data[n]}
        if not copies:
            return self._as_source(dataset)
        main = inputs.index(self._traced_input(dataset))
        origin, node = copies[main].origin, self._node(dataset)
        at = self._chain.nodes.index(node) if node in self._chain.nodes else None
        paired = {
            n: Pairing(traced.origin, at, role)
            for n, traced in copies.items()
            if n != main and origin and traced.origin
            if (role := pairings.role(self._node(inputs[main]), self._node(inputs[n]), len(copies)))
        }
        earlier = len(origin.pairings) if origin else 0

        def regroup(*parts: Any) -> Any:
            names = (f"{ZIPPED}{earlier + number:03}" for number in range(len(paired)))
            tags = {**parts[main][0], **{name: parts[n][0][ROW] for name, n in zip(names, paired)}}
            elements = [part[1] if n in copies else part for n, part in enumerate(parts)]
            return tags, data_nest.pack_sequence_as(dataset._datasets, elements)

        joined = tuple(copies[n].dataset if n in copies else each for n, each in enumerate(inputs))
        if origin:
            origin = dataclasses.replace(origin, pairings=(*origin.pairings, *paired.values()))
        return TracedCopy(Dataset.zip(joined).map(as_written(regroup)), origin, copies[main].note)

    def concatenate(self, dataset: Any) -> TracedCopy:
        return self._joined(
            dataset, dataset._inputs(), lambda parts: parts[0].concatenate(parts[1])
        )

    def sample(self, dataset: Any) -> TracedCopy:
        def join(parts: list[Any]) -> Any:
            return type(dataset)(dataset._selector_input, parts, dataset._stop_on_empty_dataset)

        return self._joined(dataset, dataset._data_inputs, join)

    def _joined(
        self, dataset: Any, inputs: list[Any], join: Callable[[list[Any]], Any]
    ) -> TracedCopy:
        """Each input's stores get numbers of their own."""
        copies = [self.build(each) for each in inputs]
        origins = [traced.origin for traced in copies if traced.origin]
        ranks = {traced.tags[ROW].shape.rank for traced in copies if traced.origin}
        total = sum(len(origin.stores) for origin in origins)
        if len(origins) < len(copies) or len(ranks) > 1 or total > MOST_STORES:
            return self._as_source(dataset, join([untagged(traced.dataset) for traced in copies]))
        with_stored = all(STORED in traced.tags for traced in copies)
        parts, stores = [], list[Store]()
        for traced, origin in zip(copies, origins):
            parts.append(traced.dataset.map(renumbering(len(stores), with_stored)))
            stores += origin.stores
        return TracedCopy(join(parts), Origin(stores))


def _only_the_original_shows(cache_file: str) -> bool:
    """A finished cache is served whatever comes before it; a locked or misplaced one raises."""
    there = any(map(tf.io.gfile.exists, (f"{cache_file}.index", f"{cache_file}_0.lockfile")))
    return there or not os.access(os.path.dirname(cache_file) or ".", os.W_OK)


def _expanded(inputs: Any, original: Any, function: Callable[..., Any]) -> Any:
    if not hasattr(original, "_cycle_length"):
        return inputs.flat_map(function)
    options = parallelism(original)
    if not options and type(original).__name__ == "ParallelInterleaveDataset":  # num_parallel_reads
        options = {"num_parallel_calls": original._cycle_length}
    return inputs.interleave(function, original._cycle_length, original._block_length, **options)


_ARGUMENTS = {
    "batch": ("_batch_size", "_drop_remainder"),
    "repeat": ("_count",),
    "take": ("_count",),
    "skip": ("_count",),
    "shard": ("_num_shards", "_index"),
    "ignore_errors": (),
}
_REBUILDERS: dict[str, Callable[[Builder, Any], TracedCopy | None]] = {
    "TensorSlice": Builder.slices,
    "Shuffle": Builder.shuffle,
    "Cache": Builder.cache,
    "Snapshot": Builder.snapshot,
    "Prefetch": Builder.prefetch,
    "CopyToDevice": Builder.copy_to_device,
    "AssertCardinality": Builder.assert_cardinality,
    "Options": Builder._input,
    "PaddedBatch": Builder.padded_batch,
    "GroupByWindow": Builder.buckets,
    "Zip": Builder.zip,
    "Concatenate": Builder.concatenate,
    "DirectedInterleave": Builder.sample,
    **dict.fromkeys(("Repeat", "Take", "Skip", "Shard", "IgnoreErrors"), Builder.same_stage),
    **dict.fromkeys(("Batch", "ParallelBatch"), Builder.batch),
    **dict.fromkeys(("Map", "ParallelMap"), Builder.map),
    **dict.fromkeys(("Filter", "TakeWhile"), Builder.filter),
    **dict.fromkeys(("Unbatch", "Rebatch"), Builder.unbatch),
    **dict.fromkeys(("FlatMap", "Interleave", "ParallelInterleave"), Builder.expand),
}
