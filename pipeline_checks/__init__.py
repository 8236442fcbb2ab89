"""Assertions and benchmarks for machine-learning input pipelines.

Names load on first use, so that the pytest plugin costs nothing until a test needs it.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline_checks.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        private = name != "__all__" and (name.startswith("_") or not name.isidentifier())
        if not private and importlib.util.find_spec(f"{__name__}.{name}") is None:
            api = importlib.import_module(f"{__name__}.api")
            if hasattr(api, name):
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
