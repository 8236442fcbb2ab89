"""Assertions and benchmarks for machine-learning input pipelines.

Names load on first use, so that the pytest plugin costs nothing until a test needs it.
"""

import importlib
import importlib.machinery
import sys
from typing import TYPE_CHECKING, Any


class _UsualImport:
    """pytest rewrites the asserts in a plugin's modules, which ignores their compiled form."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        ours = name.startswith(f"{__name__}.")
        return importlib.machinery.PathFinder.find_spec(name, path) if ours else None


if "_pytest" in sys.modules:
    sys.meta_path.insert(0, _UsualImport)

importlib.import_module(f"{__name__}.core.locations").note_where_pipelines_are_built()

if TYPE_CHECKING:
    from pipeline_checks.api import *  # noqa: F403
else:
    from pipeline_checks import api

    __all__ = sorted(api.MODULES)

    def __getattr__(name: str) -> object:
        if name not in api.MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, api.load(name))

    def __dir__() -> list[str]:
        return __all__
