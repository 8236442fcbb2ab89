"""Where the leaves of a batch are, and which of their axes counts samples."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline_checks.loaders import fields_of, tensor_of
from pipeline_checks.loaders.base import Structure, Tensor

Path = tuple[Any, ...]
MAX_DEPTH = 32
_SCALARS = (str, bytes, numbers.Number, np.generic, type(None))
_MOST_FIELDS = 4  # a longer list of like arrays is sooner a list of samples than of fields
_LABEL = re.compile(r"(^|_)(labels?|targets?|y|class|classes|category|cls)($|_)", re.IGNORECASE)


def name_of(path: Path, root: str = "batch") -> str:
    return root + "".join(f"[{part!r}]" for part in path)


def is_label(path: Path) -> bool:
    """By its name, or by its place in an `(inputs, labels)` pair."""
    return path[:1] == (1,) or any(isinstance(p, str) and _LABEL.search(p) for p in path[-1:])


def refuse_deep(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"A batch contains itself or is nested more than {MAX_DEPTH} levels deep; pass a "
            "pipeline whose batches are plain nests of tuples, lists and dicts."
        )


def _is_sequence(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def _all_scalars(node: Any) -> bool:
    return all(isinstance(item, _SCALARS) for item in node)


def _parts(node: Any) -> dict[Any, Any] | None:
    """A container's children."""
    if _is_sequence(node):
        return dict(enumerate(node))
    if isinstance(node, _SCALARS) or type(node) is np.ndarray:
        return None
    if type(node).__name__ == "PackedSequence":
        return None
    return fields_of(node)


def output_leaves(node: Any, path: Path = ()) -> dict[Path, Any]:
    """The leaves of a nest that need have no batch axis."""
    refuse_deep(len(path))
    if (_is_sequence(node) and _all_scalars(node)) or (parts := _parts(node)) is None:
        return {path: node}
    return {
        p: v for key, part in parts.items() for p, v in output_leaves(part, (*path, key)).items()
    }


def _signature(node: Any) -> Any:
    if _is_sequence(node):
        return "sequence"
    if (parts := _parts(node)) is not None:
        return tuple(parts)
    return len(found.shape) if (found := tensor_of(node)) else type(node)


def _alike(node: Any) -> bool:
    kinds = {(_signature(item), str(getattr(item, "dtype", ""))[:2]) for item in node[:64]}
    return len(kinds - {(type(None), "")}) <= 1


def _lengths(node: Any, depth: int = 0) -> Iterator[int]:
    """Every number that could be the batch size."""
    refuse_deep(depth)
    if _is_sequence(node):
        for item in node[:8]:
            yield from _lengths(item, depth + 1)
        if _alike(node) or _all_scalars(node):
            yield len(node)
    elif (parts := _parts(node)) is not None:
        for item in parts.values():
            yield from _lengths(item, depth + 1)
    elif (found := tensor_of(node)) and found.shape:
        yield found.shape[0] or 0


def _constant(value: Any) -> Tensor:
    return Tensor((), "", lambda: value)


NOTHING = _constant(None)


def _holds_graphs(batch: Any, size: int) -> bool:
    """Whether nodes are laid end to end, with each one's sample number, beside `size` labels."""
    vectors = {
        key: found
        for key, part in (_parts(batch) or {}).items()
        if (found := tensor_of(part)) and len(found.shape) == 1
    }
    if size < 2 or not any(is_label((k,)) and v.shape == (size,) for k, v in vectors.items()):
        return False
    longer = (np.asarray(v.values()) for v in vectors.values() if (v.shape[0] or 0) > size)
    return any(
        each.dtype.kind == "i"
        and (each[0], each[-1]) == (0, size - 1)
        and (np.diff(each) >= 0).all()
        for each in longer
    )


class Layout:
    """Decided once, on the first batch, so that a short last batch is read like the others."""

    def __init__(
        self, first: Any, structure: Structure | None = None, batched: bool | None = None
    ) -> None:
        structure = structure or Structure()
        self._collated = structure.collated
        self._per_sample: set[Path] = set()
        lengths = list(dict.fromkeys(_lengths(first)))
        self.batched = structure.batched if batched is None else batched
        if self.batched is None:
            self.batched = bool(lengths) and not self._is_sample(first)
        self.axes: dict[Path, int | None] = {}
        if not self.batched:
            self.axes = dict.fromkeys(self.leaves(first), 0)
            return
        if not lengths:
            raise ValueError(
                f"The pipeline gives a {type(first).__name__} with no batch axis; pass "
                "batched=False if its elements are samples."
            )
        size = max(lengths, key=lambda n: self._merit(first, n, structure.batch_size))
        self._fit(first, size, (), self._per_sample)
        for path, leaf in self.leaves(first).items():
            shape = leaf.shape
            self.axes[path] = 0 if shape[:1] == (size,) else 1 if shape[1:2] == (size,) else None
        self._anchor = next((path for path, axis in self.axes.items() if axis == 0), ())

    @staticmethod
    def _is_sample(first: Any) -> bool:
        """Whether this is one `(features, label)` pair, whose label has no batch axis."""
        if isinstance(first, list) and (len(first) != 2 or _all_scalars(first)):
            return False
        parts = _parts(first) or {}
        labels = [item for key, item in parts.items() if is_label((key,))]
        single = [
            isinstance(item, numbers.Number | np.generic)
            or getattr(tensor_of(item), "shape", None) == ()
            for item in labels
        ]
        if isinstance(first, tuple) and len(first) > 2 and _all_scalars(first):
            return len({type(item) for item in first}) > 1
        return bool(single) and all(single)

    def _merit(self, first: Any, size: int, declared: int | None) -> tuple[float, ...]:
        per_sample: set[Path] = set()
        fit = self._fit(first, size, (), per_sample) or 0.0
        at_root = () in per_sample
        many = at_root and len(first) > _MOST_FIELDS and not isinstance(first, tuple)
        # (time, batch) tokens beside (batch,) labels: the labels are right.
        sideways = False
        if not at_root and (parts := _parts(first)):
            found = [(each, t.shape) for each in parts.values() if (t := tensor_of(each))]
            sideways = any(shape[1:2] == (size,) for _, shape in found) and any(
                shape == (size,) and "int" in str(getattr(each, "dtype", ""))
                for each, shape in found
            )
        known = (size == declared and fit > 0) or _holds_graphs(first, size)
        return known, round(fit, 6), many, -len(per_sample), sideways

    def _fit(self, node: Any, size: int, path: Path, per_sample: set[Path]) -> float | None:
        """The share of `node` that has `size` samples; None if it has no axis at all."""
        refuse_deep(len(path))
        if (parts := _parts(node)) is None:
            found = tensor_of(node)
            return float(found.shape[0] == size) if found and found.shape else None
        sequence = _is_sequence(node)
        if sequence and not node:
            return None
        if sequence and _all_scalars(node):
            per_sample.add(path)
            return float(len(node) == size)
        possible = sequence and not self._collated and len(node) == size and _alike(node)
        if possible and len(node) > _MOST_FIELDS:
            per_sample.add(path)
            return 1.0
        if possible and isinstance(node, tuple) and isinstance(node[0], list):
            possible = _all_scalars(node[0])  # a few lists of arrays are a few fields
        inner: set[Path] = set()
        fits = [self._fit(item, size, (*path, key), inner) for key, item in parts.items()]
        known = [fit for fit in fits if fit is not None]
        fit = sum(known) / len(known) if known else None
        # A list of vectors within a batch is sooner its samples than its fields.
        vectors = isinstance(node, list) and path and {_signature(item) for item in node} == {1}
        fit = fit * 0.99 if fit and vectors and not self._collated else fit
        # Three RGB images, or two targets of two boxes each, fit as fields by coincidence.
        samples = possible and (_signature(node[0]) == 3 or isinstance(node[0], dict))
        if possible and ((path and (fit != 1 or samples)) or (fit != 1 and isinstance(node, list))):
            per_sample.add(path)
            return 1.0
        per_sample |= inner
        return fit

    def leaves(self, batch: Any) -> dict[Path, Tensor]:
        """Every leaf. A sample's leaves are given a batch axis."""
        found: dict[Path, Tensor] = {}
        (self._walk if self.batched else self._walk_sample)(batch, (), found)
        return found

    def _walk(self, node: Any, path: Path, found: dict[Path, Tensor]) -> None:
        refuse_deep(len(path))
        if _is_sequence(node) and (path in self._per_sample or (node and _all_scalars(node))):
            self._walk_samples(node, path, found)
        elif _is_sequence(node) and not node:
            found[path] = NOTHING
        elif (parts := _parts(node)) is not None:
            for key, item in parts.items():
                self._walk(item, (*path, key), found)
        else:
            found[path] = NOTHING if node is None else tensor_of(node) or _constant(node)

    def _walk_samples(self, samples: Any, path: Path, found: dict[Path, Tensor]) -> None:
        """Samples that are all dicts, or all pairs, become one leaf per field."""
        refuse_deep(len(path))
        first = samples[0] if samples else None
        pair = not path and isinstance(first, tuple)
        if (pair or not _is_sequence(first)) and (keys := _parts(first)):
            rows = [_parts(sample) or {} for sample in samples]
            if all(row.keys() == keys.keys() for row in rows):
                for key in keys:
                    self._walk_samples([row[key] for row in rows], (*path, key), found)
                return
        device = leaf.device if (leaf := tensor_of(first)) else ""
        found[path] = Tensor((len(samples),), device, lambda: samples)

    def _walk_sample(self, node: Any, path: Path, found: dict[Path, Tensor]) -> None:
        refuse_deep(len(path))
        row = _is_sequence(node) and (
            isinstance(node, list) and _all_scalars(node) if not path else not self._collated
        )
        if not row and (parts := _parts(node)) is not None:
            for key, item in parts.items():
                self._walk_sample(item, (*path, key), found)
        elif (leaf := tensor_of(node)) is not None:
            found[path] = Tensor((1,), leaf.device, lambda: [leaf.values()])
        else:
            found[path] = Tensor((1,), "", lambda: [node])

    def count(self, leaves: dict[Path, Tensor]) -> int:
        if not self.batched:
            return 1
        for leaf in (leaves.get(self._anchor), *leaves.values()):
            if leaf is not None and leaf.shape:
                return leaf.shape[0] or 0
        return 0

    def size(self, batch: Any) -> int:
        """The number of samples in `batch`."""
        return self.count(self.leaves(batch)) if self.batched else 1
