"""Finds the file or row that makes a tf.data pipeline raise, which its error seldom says."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time

import numpy as np
import tensorflow as tf

from pipeline_checks.core import scope
from pipeline_checks.core.display import listing
from pipeline_checks.core.findings import Finding
from pipeline_checks.loaders.origin import Origin
from pipeline_checks.loaders.tensorflow import tags, tracing
from pipeline_checks.loaders.tensorflow.stages import Chain, label

_SEARCH_SECONDS = 20
_BOILERPLATE = re.compile(
    r"\{\{function_node \w*IteratorGetNext[^}]*\}\} |\s*\[\[\{\{.*?\}\}\]\]| \[Op:IteratorGetNext\]"
    r"|Error in user-defined function passed to \S+ transformation with iterator: \S+ "
)


def without_boilerplate(text: str) -> str:
    """TensorFlow wraps the cause of an error in the names of its own nodes and iterators."""
    return _BOILERPLATE.sub("", text)


def with_sample_name(fault: Finding, chain: Chain, origin: Origin) -> Finding:
    """Sends the samples through each map again, and names those that go in but do not come out."""
    if fault.code != "pipeline-error":
        return fault
    give_up = time.monotonic() + _SEARCH_SECONDS
    with scope.entered() as now, contextlib.suppress(tf.errors.OpError):
        ignored = max(chain.find("ignore_errors"), default=-1)
        for at in (at for at in chain.find("map") if at > ignored):
            dataset = chain.nodes[at].dataset
            inputs = tracing.copy_up_to(dataset._input_dataset, chain, now)
            if (ids := _first_failure(inputs, dataset, chain.size(), give_up)) is not None:
                names = listing(map(origin.name, ids.tolist()))
                what = names if len(ids) == 1 else f"the batch of {names}"
                stages = tuple(map(label, chain.nodes))
                cause = f"It comes from {what}."
                return dataclasses.replace(fault, cause=cause, stages=stages, at=at)
    return fault


def _first_failure(
    inputs: tags.TracedCopy, stage: tf.data.Dataset, size: int | None, give_up: float
) -> np.ndarray | None:
    apply = tf.function(lambda element: tags.call(stage._map_func, element), autograph=False)
    apply = apply.get_concrete_function(inputs.dataset.element_spec[1])
    for item in inputs.dataset.take(size or -1):
        element, trace = inputs.unpack(item)
        try:
            apply(element)
        except tf.errors.OpError:
            return trace.rows if trace else None
        if time.monotonic() > give_up:
            break
    return None
