"""How to run a test at the ref as it runs here, without this run's reports and selections."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import pytest

from pipeline_checks.plugin.against.checkout import Checkout


def orders(item: pytest.Item, made: Checkout) -> tuple[dict[str, Any], Path]:
    """What the other process needs to know, and the folder to start it in."""
    config = item.config

    def moved(path: Path) -> Path:
        path = path.resolve()
        inside = path.is_relative_to(made.repository)
        return made.tree / path.relative_to(made.repository) if inside else path

    arguments = [str(moved(item.path)), f"--rootdir={moved(config.rootpath)}"]
    if config.inipath is not None and moved(config.inipath).is_file():
        arguments += ["-c", str(moved(config.inipath))]
    for override in config.option.override_ini or ():
        arguments += ["-o", override]
    for plugin in config.option.plugins:
        arguments += ["-p", plugin]
    arguments += ["-o", "addopts=", "-o", f"cache_dir={made.scratch / 'cache'}"]
    arguments += [f"--import-mode={config.option.importmode}", "--benchmark-enable", "-q"]

    start = config.invocation_params.dir.resolve()
    cwd = moved(start) if start.is_relative_to(made.repository) else made.tree.parent
    cwd.mkdir(parents=True, exist_ok=True)
    return {
        "repository": str(made.repository),
        "tree": str(made.tree),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "arguments": arguments,
        "options": _project_options(config),
    }, cwd


def _project_options(config: pytest.Config) -> dict[str, bytes]:
    """The values given to options that a conftest.py adds, such as `--data-dir`, pickled."""
    given = {}
    # pytest has no public list of them. Without it, the test at the ref gets the defaults.
    for option in getattr(getattr(config._parser, "_anonymous", None), "options", ()):
        value = getattr(config.option, option.dest, None)
        if value != getattr(option, "default", None):
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                given[option.dest] = pickle.dumps(value)
    return given
