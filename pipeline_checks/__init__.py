"""Assertions and benchmarks for machine-learning input pipelines.

Names load on first use, so that the pytest plugin costs nothing until a test needs it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline_checks.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name == "__all__" or name.startswith(("assert_", *_OTHERS)):
        return getattr(importlib.import_module("pipeline_checks.api"), name)
    raise AttributeError(f"module 'pipeline_checks' has no attribute {name!r}")


_OTHERS = ("audit", "compare", "from_session", "profile", "record", *"CFPRSTU")
