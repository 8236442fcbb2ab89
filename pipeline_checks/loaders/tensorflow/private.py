"""Every use of TensorFlow's private API for reading and describing pipelines. `tracing.py` has
those for rebuilding them.

Callers treat any error from here as "unknown": the diagnosis gets shorter, or the read slower,
and the verdict stays right.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

_KINDS = {
    "tensor_slice": "from_tensor_slices",
    "tensor": "from_tensors",
    "parallel_map": "map",
    "parallel_batch": "batch",
    "parallel_interleave": "interleave",
    "map_and_batch": "batch",
    "directed_interleave": "sample_from_datasets",
    "t_f_record": "TFRecordDataset",
    "text_line": "TextLineDataset",
    "fixed_length_record": "FixedLengthRecordDataset",
    "csv": "CsvDataset",
    "variant": "dataset",
}
_HIDDEN = {"options", "restructured", "dense_to_ragged", "assert_cardinality"}
_BATCH, _PARALLEL = ("_batch_size", "_drop_remainder"), ("_num_parallel_calls", "_deterministic")
_SHUFFLE = ("_buffer_size", "_seed", "_seed2")
# What each class must have. A missing setting would otherwise pass for one that was not given.
_SETTINGS = {
    "_BatchDataset": _BATCH,
    "CacheDataset": ("_filename",),
    "_CopyToDeviceDataset": ("_target_device",),
    "_DirectedInterleaveDataset": ("_stop_on_empty_dataset",),
    "_InterleaveDataset": ("_cycle_length",),
    "_LoadDataset": ("_reader_func",),
    "_PaddedBatchDataset": _BATCH,
    "_ParallelBatchDataset": (*_BATCH, *_PARALLEL),
    "_ParallelInterleaveDataset": (*_PARALLEL, "_cycle_length"),
    "_ParallelMapDataset": _PARALLEL,
    "_PrefetchDataset": ("_buffer_size",),
    "_RandomDataset": ("_seed", "_seed2", "_rerandomize"),
    "_RebatchDataset": ("_batch_sizes", "_drop_remainder"),
    "_RepeatDataset": ("_count",),
    "_ShardDataset": ("_num_shards", "_index"),
    "_ShuffleAndRepeatDataset": (*_SHUFFLE, "_count"),
    "_ShuffleDataset": (*_SHUFFLE, "_reshuffle_each_iteration"),
    "_SkipDataset": ("_count",),
    "_TakeDataset": ("_count",),
}
_ALL_SETTINGS = {name for names in _SETTINGS.values() for name in names}


@dataclasses.dataclass
class Function:
    """What a stage's traced functions hold."""

    python: Any = None
    ops: frozenset[str] = frozenset()
    seeded: frozenset[str] = frozenset()
    """The ops that have a seed of their own, or the global one."""


@dataclasses.dataclass(eq=False)
class Node:
    kind: str
    dataset: Any
    inputs: list[Node]
    settings: dict[str, Any]
    function: Function


def _function(dataset: Any) -> Function:
    ops, seeded = set(), set()
    # `Dataset.load` does not list the function that orders its shards.
    wrappers = dataset._functions() or [
        each for each in [vars(dataset).get("_reader_func")] if each
    ]
    for wrapper in wrappers:
        graph = wrapper.function.graph.as_graph_def()
        for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def)):
            ops.add(node.op)
            if any(name in node.attr and node.attr[name].i for name in ("seed", "seed2")):
                seeded.add(node.op)
    return Function(wrappers[0]._func if wrappers else None, frozenset(ops), frozenset(seeded))


def _setting(value: Any) -> Any:
    value = value.numpy() if tf.is_tensor(value) else value
    return value.item() if getattr(value, "shape", None) == () else value


def _settings(dataset: Any) -> dict[str, Any]:
    name = type(dataset).__name__
    if missing := [each for each in _SETTINGS.get(name, ()) if not hasattr(dataset, each)]:
        raise AttributeError(f"TensorFlow's {name} has no {missing[0]}")
    return {each[1:]: _setting(getattr(dataset, each, None)) for each in _ALL_SETTINGS}


def graph_of(dataset: Any, seen: dict[int, Node] | None = None) -> Node:
    """The stages behind `dataset`, without TensorFlow's own wrappers."""
    seen = {} if seen is None else seen
    if id(dataset) in seen:
        return seen[id(dataset)]
    name = type(dataset).__name__
    if name == "DatasetV1Adapter":
        return graph_of(dataset._dataset, seen)
    stem = re.sub(r"^_|Dataset(V\d)?$", "", name)
    kind = re.sub(r"(?<!^)(?=[A-Z])", "_", stem).lower()
    kind = _KINDS.get(kind, kind)
    inputs = [graph_of(part, seen) for part in dataset._inputs()]
    function = _function(dataset)
    internal = getattr(function.python, "__module__", None) or ""
    if kind in _HIDDEN or (kind == "map" and internal.endswith(("unbatch_op", "rebatch_op"))):
        return inputs[0]
    if "GeneratorDataset" in function.ops and internal.startswith("tensorflow."):
        kind, inputs = "from_generator", []
    if kind in ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset"):
        names = dataset._filenames
        inputs = [graph_of(names, seen)] if isinstance(names, tf.data.Dataset) else []
        if inputs and inputs[0].kind == "from_tensor_slices":
            inputs = []
    if kind == "sample_from_datasets":  # the selector comes first, and is no data
        inputs = [*inputs[1:], inputs[0]]
    if kind == "prefetch" and inputs[0].kind == "copy_to_device":
        copy = inputs[0]
        return seen.setdefault(
            id(dataset), dataclasses.replace(copy, kind="prefetch_to_device", dataset=dataset)
        )
    settings = _settings(dataset)
    if kind == "data_service":
        # A serialised message, in which the default policy, OFF, takes no bytes.
        settings["sharded"] = bool(dataset._processing_mode.numpy())
    return seen.setdefault(id(dataset), Node(kind, dataset, inputs, settings, function))


def source_arrays(dataset: Any) -> Any:
    """What was given to `from_tensor_slices`."""
    if not all(type(leaf) is tf.TensorSpec for leaf in tf.nest.flatten(dataset.element_spec)):
        raise NotImplementedError("ragged and sparse tensors are kept in an opaque form")
    return tf.nest.pack_sequence_as(dataset.element_spec, dataset._tensors)


def undistributed(distributed: Any) -> tuple[Any, bool]:
    """The dataset behind a distributed one, and whether an input function made it."""
    if hasattr(distributed, "_original_dataset"):
        return distributed._original_dataset, False
    return distributed._datasets[0], True


def spans_workers(distributed: Any) -> bool:
    return bool(distributed._strategy.extended._in_multi_worker_mode())


def device_scope() -> str:
    from tensorflow.python.eager import context

    return context.context().device_name


def resource(iterator: Any) -> Any:
    return iterator._iterator_resource


def release(iterator: Any) -> None:
    """Free the iterator's threads and cache lock now, though a traceback may still refer to it."""
    vars(iterator).pop("_iterator_resource", None)


class Canceller:
    """Runs reads that another thread can cancel."""

    def __init__(self) -> None:
        from tensorflow.python.eager import cancellation

        self._manager = cancellation.CancellationManager()

    def cancel(self) -> None:
        self._manager.start_cancel()

    def function(self, concrete: Any) -> Callable[..., Any]:
        return self._manager.get_cancelable_function(concrete)

    def get_next(self, iterator: Any) -> Callable[[], Any]:
        """Like `iterator.get_next`, by the same op, so that batches lie on the same device."""
        from tensorflow.python.data.util import structure
        from tensorflow.python.eager import context, execute

        spec, state = iterator.element_spec, context.context()
        types = [dtype.as_datatype_enum for dtype in iterator._flat_output_types]
        shapes = [execute.make_shape(shape, "shapes") for shape in iterator._flat_output_shapes]
        attrs = ("output_types", types, "output_shapes", shapes)
        run, rebuild = execute.execute_with_cancellation, structure.from_compatible_tensor_list
        resource(iterator)

        def get_next() -> Any:
            inputs = [resource(iterator)]
            return rebuild(
                spec, run(b"IteratorGetNext", len(types), inputs, attrs, state, self._manager)
            )

        return get_next


@contextlib.contextmanager
def intercepting_reads(read: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Have `read(iterator, usual_read)` stand in for every tf.data iterator's read."""
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator

    usual = OwnedIterator._next_internal
    OwnedIterator._next_internal = lambda self: read(self, lambda: usual(self))
    try:
        yield
    finally:
        OwnedIterator._next_internal = usual
