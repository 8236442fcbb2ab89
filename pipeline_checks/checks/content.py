"""Whether the batches have sound shapes and finite values."""

from __future__ import annotations

from collections import Counter

from pipeline_checks.checks.observed import Observed, Results, suspect_for
from pipeline_checks.core.display import count, listing
from pipeline_checks.core.findings import Finding
from pipeline_checks.recording.epochs import Leaf, Place
from pipeline_checks.recording.layout import name_of


def _at(place: Place, code: str, message: str, fix: str, cause: str = "") -> Finding:
    return Finding(code, message, fix, cause, epoch=place.epoch, step=place.step)


def shapes(observed: Observed) -> Results:
    yield from observed.recording.batch_faults
    yield from observed.proven("bad-shape")
    leaves = list(observed.recording.leaves.values())
    yield from _stacked_batches(observed)
    yield from _zipped_lists(observed, leaves)
    for leaf in leaves:
        ranks = {len(shape): (shape, place) for shape, place in leaf.shapes.items()}
        if leaf.axis is not None and len(ranks) > 1 and _is_stacked(leaf):
            (before, _), (shape, place), *_ = ranks.values()
            message = f"{leaf.name} has shape {shape} at {place}, after {before}."
            yield _at(place, "bad-shape", message, "squeeze only the axis that you mean.")
        elif leaf.axis == 1 and leaf.real and len(leaf.shape) == 1 and None not in leaf.shape:
            message = f"{leaf.name} has shape {next(iter(leaf.shapes))}, with the batch axis last."
            yield _at(Place(1, 1), "bad-shape", message, "put the batch axis first.")
        elif leaf.axis is None and leaf.path in observed.label_paths and not leaf.constant:
            yield from _other_batch_size(observed, leaf, leaves)


def _is_stacked(leaf: Leaf) -> bool:
    """In a list of arrays, an empty one need not have the others' axes."""
    return not any(None in shape or 0 in shape for shape in leaf.shapes)


def _stacked_batches(observed: Observed) -> Results:
    """Two batching stages may be making windows; the stated size tells."""
    inner = {leaf.shape[0] if leaf.shape else 0 for leaf in observed.recording.per_sample}
    length = (inner.pop() if len(inner) == 1 else 0) or 0
    rows, size = observed.recording.epochs[0].samples * length, observed.size or 0
    twice = suspect_for(observed.structure, "bad-shape") and observed.stated_size
    if twice and length > 1 and size / 2 < rows <= size:
        message = f"each element of a batch is itself a batch of {length:,} samples."
        yield observed.finding("bad-shape", message, "batch once.")


def _zipped_lists(observed: Observed, leaves: list[Leaf]) -> Results:
    """The default collate turns each sample's list into one tensor per position."""
    items = [leaf for leaf in leaves if leaf.path and isinstance(leaf.path[-1], int)]
    for parent, number in Counter(leaf.path[:-1] for leaf in items).items():
        parts = [leaf for leaf in items if leaf.path[:-1] == parent]
        alike = len({leaf.dtype for leaf in parts}) == 1 and all(leaf.shape == () for leaf in parts)
        zips = (
            observed.structure.collated
            and observed.recording.loop != "keras"
            and not observed.structure.rigid
        )
        if zips and alike and parts[0].numeric and number >= (5 if parent else 10):
            yield _at(
                Place(1, 1),
                "bad-shape",
                f"{name_of(parent)} is a list of {number:,} tensors of {observed.batch_size:,} "
                "values each, so its batch axis comes second.",
                "have the dataset return that field as a tensor or an array.",
                "The default collate function zips Python lists instead of stacking them.",
            )


def _other_batch_size(observed: Observed, leaf: Leaf, leaves: list[Leaf]) -> Results:
    lengths, size = [shape[0] for shape in leaf.shapes if shape], observed.batch_size
    if not lengths or not lengths[0] or len(lengths) > 2 or observed.recording.epochs[0].steps < 4:
        return
    flattened = any(lengths[0] == size * (n or 0) for other in leaves for n in other.shape)
    if not flattened:
        message = (
            f"{leaf.name} has {count(lengths[0], 'row')} in a batch of {count(size, 'sample')}."
        )
        yield _at(Place(1, 1), "bad-shape", message, "cut every field with the same indices.")


def finite(observed: Observed) -> Results:
    def allowed(leaf: Leaf) -> bool:
        if isinstance(names := observed.hints.allow_nan, bool):
            return names
        return any(name == leaf.name or name in leaf.path for name in names)

    bad = [
        (place, leaf, kind, number)
        for leaf in observed.recording.leaves.values()
        for kind, (number, place) in leaf.non_finite.items()
        if kind != "NaN" or not allowed(leaf)
    ]
    if not bad:
        return
    total = sum(epoch.samples for epoch in observed.recording.epochs)
    lines = (
        f"{leaf.name} holds {kind} in {number:,} of the {total:,} samples read, first at {place}"
        for place, leaf, kind, number in bad
    )
    if all(kind == "NaN" for _, _, kind, _ in bad):
        names = [
            leaf.path[-1] if isinstance([0, *leaf.path][-1], str) else leaf.name
            for _, leaf, _, _ in bad
        ]
        declare = (
            f"If NaN marks missing values, pass allow_nan={names if len(names) < 5 else True}."
        )
    else:
        declare = "If it is meant, pass ignore=['non-finite'] to the audit."
    fix = f"look for a log of zero, a division by zero or an empty field. {declare}"
    yield _at(min(place for place, *_ in bad), "non-finite", f"{listing(lines)}.", fix)
