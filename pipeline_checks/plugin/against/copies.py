"""Finds the project's packages where this process imports them from outside the working tree.

After `pip install .` both processes would import one copy, and compare it with itself.
"""

from __future__ import annotations

import importlib.metadata
import json
import re
import sys
import sysconfig
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline_checks.plugin.against.checkout import Checkout
from pipeline_checks.plugin.against.imports import is_installed


@dataclass(frozen=True)
class Copy:
    installed: Path
    """A package's folder, or a single module."""
    source: Path
    """The same, relative to the repository."""
    stale: str | None
    """A file in which it differs from the working tree."""


def find(checkout: Checkout, own_files: Collection[str]) -> list[Copy]:
    repository = checkout.repository
    sources = _packages(own_files)
    copies = []
    for name, installed in _imported_from_outside(repository):
        matches = []
        for source in sources.get(installed.name, ()):
            here = _contents(installed)
            now, then = _contents(repository / source), _contents(checkout.tree / source)
            shared = sum(text in (now.get(f), then.get(f)) for f, text in here.items() if text)
            if shared or _built_here(name, repository, own_files):
                stale = next(
                    (str(source / f) for f in here if now.get(f, here[f]) != here[f]), None
                )
                matches.append((shared, Copy(installed, source, stale)))
        if matches:
            copies.append(max(matches, key=lambda match: match[0])[1])
    return copies


def _packages(own_files: Collection[str]) -> dict[str, set[Path]]:
    """The repository's outermost packages and its modules outside any, by file name."""
    modules = [Path(name) for name in own_files if name.endswith(".py")]
    folders = {module.parent for module in modules if module.name == "__init__.py"}
    found = defaultdict(set)
    for module in modules:
        outermost = next((up for up in reversed(module.parents[:-1]) if up in folders), module)
        found[outermost.name].add(outermost)
    return found


def _imported_from_outside(repository: Path) -> Iterator[tuple[str, Path]]:
    """The top-level name and the place of each outermost package or module from elsewhere."""
    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            files[name] = file
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    for name, file in files.items():
        if name.rpartition(".")[0] in files or name == "pipeline_checks":
            continue
        path = Path(file).resolve()
        if is_installed(path) or not any(map(path.is_relative_to, (repository, standard))):
            yield name.partition(".")[0], path.parent if path.name == "__init__.py" else path


def _contents(place: Path) -> dict[Path, bytes]:
    files = [place] if place.is_file() else sorted(place.rglob("*.py"))
    return {file.relative_to(place): file.read_bytes().strip() for file in files}


def _built_here(module: str, repository: Path, own_files: Collection[str]) -> bool:
    """Whether the installer's records say that the module came from this project."""
    projects = set()
    for name in own_files:
        if Path(name).name == "pyproject.toml":
            try:
                projects.add(_canonical(tomllib.loads((repository / name).read_text())["project"]))
            except (OSError, ValueError, KeyError):
                continue
    for name in importlib.metadata.packages_distributions().get(module, ()):
        origin = importlib.metadata.distribution(name).read_text("direct_url.json") or "{}"
        url = json.loads(origin).get("url", "")
        if _canonical({"name": name}) in projects or f"{url}/".startswith(
            f"{repository.as_uri()}/"
        ):
            return True
    return False


def _canonical(project: dict[str, str]) -> str:
    return re.sub(r"[-_.]+", "-", project["name"]).lower()
