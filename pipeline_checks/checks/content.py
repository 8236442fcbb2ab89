"""Whether the batches have sound shapes and finite values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from pipeline_checks.checks.subject import Results, Subject, suspect_for
from pipeline_checks.display import count, listing
from pipeline_checks.findings import Finding
from pipeline_checks.recording.data import Leaf, Place
from pipeline_checks.recording.layout import is_label, name_of


def _at(place: Place, code: str, message: str, fix: str, cause: str = "") -> Finding:
    return Finding(code, message, fix, cause, epoch=place.epoch, step=place.step)


def shapes(subject: Subject) -> Results:
    yield from subject.recording.oddities
    yield from subject.proven("bad-shape")
    leaves = list(subject.recording.leaves.values())
    yield from _stacked_batches(subject)
    yield from _zipped_lists(subject, leaves)
    for leaf in leaves:
        ranks = {len(shape): (shape, place) for shape, place in leaf.shapes.items()}
        if leaf.axis is not None and len(ranks) > 1 and _is_stacked(leaf):
            (before, _), (shape, place), *_ = ranks.values()
            message = f"{leaf.name} has shape {shape} at {place}, after {before}."
            yield _at(place, "bad-shape", message, "squeeze only the axis that you mean.")
        elif leaf.axis == 1 and leaf.real and len(leaf.shape) == 1 and None not in leaf.shape:
            message = f"{leaf.name} has shape {next(iter(leaf.shapes))}, with the batch axis last."
            yield _at(Place(1, 1), "bad-shape", message, "put the batch axis first.")
        elif leaf.axis is None and is_label(leaf.path) and not leaf.constant:
            yield from _other_batch_size(subject, leaf, leaves)


def _is_stacked(leaf: Leaf) -> bool:
    """In a list of arrays, an empty one need not have the others' axes."""
    return not any(None in shape or 0 in shape for shape in leaf.shapes)


def _stacked_batches(subject: Subject) -> Results:
    """Two batching stages may be making windows; the stated size tells."""
    inner = {leaf.shape[0] if leaf.shape else 0 for leaf in subject.recording.per_sample}
    length = (inner.pop() if len(inner) == 1 else 0) or 0
    rows, size = subject.recording.epochs[0].samples * length, subject.size or 0
    twice = suspect_for(subject.structure, "bad-shape") and subject.stated
    if twice and length > 1 and size / 2 < rows <= size:
        message = f"each element of a batch is itself a batch of {length:,} samples."
        yield subject.finding("bad-shape", message, "batch once.")


def _zipped_lists(subject: Subject, leaves: list[Leaf]) -> Results:
    """The default collate turns each sample's list into one tensor per position."""
    items = [leaf for leaf in leaves if leaf.path and isinstance(leaf.path[-1], int)]
    for parent, number in Counter(leaf.path[:-1] for leaf in items).items():
        parts = [leaf for leaf in items if leaf.path[:-1] == parent]
        alike = len({leaf.dtype for leaf in parts}) == 1 and all(leaf.shape == () for leaf in parts)
        zips = (
            subject.structure.collated
            and subject.recording.loop != "keras"
            and not subject.structure.rigid
        )
        if zips and alike and parts[0].numeric and number >= (5 if parent else 10):
            yield _at(
                Place(1, 1),
                "bad-shape",
                f"{name_of(parent)} is a list of {number:,} tensors of {subject.batch_size:,} "
                "values each, so its batch axis comes second.",
                "have the dataset return that field as a tensor or an array.",
                "The default collate function zips Python lists instead of stacking them.",
            )


def _other_batch_size(subject: Subject, leaf: Leaf, leaves: list[Leaf]) -> Results:
    lengths, size = [shape[0] for shape in leaf.shapes if shape], subject.batch_size
    if not lengths or not lengths[0] or len(lengths) > 2 or subject.recording.epochs[0].steps < 4:
        return
    flattened = any(lengths[0] == size * (n or 0) for other in leaves for n in other.shape)
    if not flattened:
        message = (
            f"{leaf.name} has {count(lengths[0], 'row')} in a batch of {count(size, 'sample')}."
        )
        yield _at(Place(1, 1), "bad-shape", message, "cut every field with the same indices.")


def finite(subject: Subject, allow_nan: bool | Collection[object] = False) -> Results:
    def allowed(leaf: Leaf) -> bool:
        if isinstance(allow_nan, bool):
            return allow_nan
        return any(name == leaf.name or name in leaf.path for name in allow_nan)

    bad = [
        (place, leaf, kind, number)
        for leaf in subject.recording.leaves.values()
        for kind, (number, place) in leaf.non_finite.items()
        if kind != "NaN" or not allowed(leaf)
    ]
    if not bad:
        return
    total = sum(epoch.samples for epoch in subject.recording.epochs)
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
