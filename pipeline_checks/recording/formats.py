"""Opens recordings that earlier releases pickled.

A pickle names each class by its module. Format 1 names two modules that have since moved, so their
old names are kept importable here. Every such pickle names `pipeline_checks.Recording` first, which
loads this module.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from pipeline_checks.adapters import base
from pipeline_checks.core import findings
from pipeline_checks.recording.data import Column, Samples

sys.modules.setdefault("pipeline_checks.loaders.base", base)
sys.modules.setdefault("pipeline_checks.findings", findings)


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a recording of the present format, from those of any format."""
    if state.pop("format") > 1:
        return state
    # Format 1 kept up to 64 values of each of the first samples, which stand in for whole ones.
    examples = {path: vars(leaf).pop("examples", None) for path, leaf in state["leaves"].items()}
    values = {
        path: _as_values(rows, state["leaves"][path].numeric)
        for path, rows in examples.items()
        if rows is not None
    }
    size = min([state["epochs"][0].samples, *map(len, values.values())]) if values else 0
    for epoch in state["epochs"]:
        first = epoch is state["epochs"][0]
        kept = Samples(np.arange(size), {path: rows[:size] for path, rows in values.items()})
        epoch.kept = kept if first else Samples()
        epoch.columns = {
            path: Column(column.hashes, vars(column)["probes"], column.changes)
            for path, column in epoch.columns.items()
        }
    state["batch_faults"] = state.pop("oddities")
    return state


def _as_values(examples: np.ndarray, numeric: bool) -> Any:
    """Of text, only the length was kept. Different texts of those lengths tell as much."""
    if numeric:
        return examples
    return [str(number).ljust(int(length)) for number, length in enumerate(examples[:, 0])]
