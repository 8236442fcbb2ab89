"""Opens recordings of formats 1 and 2, whose pickles name our classes by their modules.

Those modules are gone, so stand-ins take their names. Every such pickle names
`pipeline_checks.Recording` first, which loads this module in time. A stand-in class gives its
fields and no object, and those are then brought to the present format.
"""

from __future__ import annotations

import sys
import types
from typing import Any

import numpy as np

from pipeline_checks.recording.storage import Fields, to_plain

_OLD_MODULES = {
    "findings": ["Finding"],
    "loaders.base": ["Structure", "Suspect"],
    "adapters.base": ["Structure", "Suspect", "SparseRow"],
    "recording.data": ["Column", "Epoch", "Leaf", "Moments", "Place", "Samples"],
    "recording.padding": ["Padding"],
    "recording.observers.table": ["TableColumn"],
}
_NAMED_TUPLES = {
    "Moments": ("rows", "low", "high", "sums", "squares"),
    "Padding": ("left", "bits"),
    "Place": ("epoch", "step"),
}
_RENAMED = {"probes": "sketches", "_order": "order", "oddities": "batch_faults"}
_DERIVED = {"Epoch": ("content",), "TableColumn": ("sketches", "changes")}


class _OldObject:
    """pickle fills its `__dict__`."""


class _OldTuple(tuple[Any, ...]):
    def __new__(cls, *items: Any) -> Any:
        return super().__new__(cls, items)


for _path, _names in _OLD_MODULES.items():
    _module = sys.modules[f"pipeline_checks.{_path}"] = types.ModuleType(f"pipeline_checks.{_path}")
    for _name in _names:
        setattr(
            _module, _name, type(_name, (_OldTuple if _name in _NAMED_TUPLES else _OldObject,), {})
        )


def _as_fields(value: Any) -> Any:
    kind = type(value).__name__
    if isinstance(value, _OldTuple):
        return Fields(zip(_NAMED_TUPLES[kind], value), type=kind)
    if isinstance(value, _OldObject):
        stored = (each for each in vars(value).items() if each[0] not in _DERIVED.get(kind, ()))
        return Fields(
            {_RENAMED.get(name, name): _as_fields(part) for name, part in stored}, type=kind
        )
    if isinstance(value, dict):
        return {key: _as_fields(part) for key, part in value.items()}
    return type(value)(map(_as_fields, value)) if type(value) in (list, tuple) else value


def upgraded(state: dict[str, Any], version: int) -> dict[str, Any]:
    """A recording's fields as format 3 stores them."""
    state = {_RENAMED.get(name, name): _as_fields(value) for name, value in state.items()}
    if version == 1:
        _keep_examples(state)
    return {name: to_plain(value) for name, value in state.items()}


def _keep_examples(state: dict[str, Any]) -> None:
    """Format 1 kept up to 64 values of each of the first samples, which stand in for whole ones."""
    values = {}
    for path, leaf in state["leaves"].items():
        if (rows := leaf.pop("examples", None)) is not None:
            is_numeric = next(iter(leaf["dtypes"]), "object") not in ("str", "object")
            # Of text, only the length was kept. Different texts of those lengths tell as much.
            texts = (str(number).ljust(int(row[0])) for number, row in enumerate(rows))
            values[path] = rows if is_numeric else list(texts)
    first = state["epochs"][0]
    size = min([int(first["sizes"].sum()), *map(len, values.values())]) if values else 0
    kept = {path: rows[:size] for path, rows in values.items()}
    first["kept"] = Fields(type="Samples", positions=np.arange(size), values=kept)
