"""Which inputs of a `zip` are parts of one sample, and so must stay in step."""

from __future__ import annotations

import tensorflow as tf

from pipeline_checks.loaders.tensorflow import stages
from pipeline_checks.loaders.tensorflow.private import Node


def role(main: Node, other: Node, inputs: int) -> str | None:
    """The `Pairing.role` of `other`, or None where it is out of step on purpose.

    Mixup zips whole samples, and triplets, semi-supervised learning and unpaired translation zip
    collections that have nothing to do with each other.
    """
    sources = [next(n for n in stages.upstream(end) if not n.inputs) for end in (main, other)]
    sizes = {stages.cardinality(source) for source in sources}
    ours, theirs = (end.dataset.element_spec for end in (main, other))
    if len(sizes) > 1 or any(isinstance(spec, tuple) and len(spec) > 1 for spec in (ours, theirs)):
        return None
    if _kinds(ours) != _kinds(theirs):
        return "field"
    return "alike" if inputs == 2 else None


def _kinds(spec: object) -> list[object]:
    """Types, numbers of axes and last lengths. Two views may differ in height and width."""
    return [
        (leaf.dtype, leaf.shape.rank, tuple(leaf.shape[-1:]) if leaf.shape.rank else ())
        for leaf in tf.nest.flatten(spec)
        if hasattr(leaf, "dtype")
    ]
