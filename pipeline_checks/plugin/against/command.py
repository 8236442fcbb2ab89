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
    arguments += ["--benchmark-disable-gc"] if config.option.benchmark_disable_gc else []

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


class _Names:
    """Stands in for pytest's parser and for its groups, and notes the options that are added."""

    def __init__(self) -> None:
        self.added: set[str] = set()

    def addoption(self, *names: str, **_: Any) -> None:
        self.added.update(names)

    def __getattr__(self, _: str) -> Any:
        return lambda *_, **__: self


def _project_options(config: pytest.Config) -> dict[str, bytes]:
    """The values given to options that the project adds, such as `--data-dir`, pickled."""
    names, manager = _Names(), config.pluginmanager
    installed = [plugin for plugin, _ in manager.list_plugin_distinfo()]
    for hook in config.hook.pytest_addoption.get_hookimpls():
        if hook.plugin not in installed and not hook.function.__module__.startswith("_pytest."):
            hook.function(*({"parser": names, "pluginmanager": manager}[n] for n in hook.argnames))
    given = {}
    # pytest has no public list of the options.
    for group in (config._parser._anonymous, *config._parser._groups):
        for option in group.options:
            value = getattr(config.option, option.dest, None)
            if names.added & set(option.names()) and value != getattr(option, "default", None):
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    given[option.dest] = pickle.dumps(value)
    return given
