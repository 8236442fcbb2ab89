"""Makes the other process import the ref's code, and proves that it did."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType

_LIBRARY = Path(__file__).resolve().parents[2]


def is_installed(path: Path) -> bool:
    """Whether it belongs to an environment, which may well be inside the repository."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


class Redirect:
    """An import finder that turns each answer in the working tree into the same file at the ref.

    It asks the other finders, so it covers `sys.path`, `.pth` files and editable installs' hooks.
    """

    def __init__(
        self, repository: Path, tree: Path, copies: Mapping[str, str], own_files: Collection[str]
    ) -> None:
        self._repository = repository
        self._tree = tree
        self._copies = {Path(installed): Path(source) for installed, source in copies.items()}
        self._own_files = set(own_files)
        self._borrowed: dict[Path, str] = {}

    def relative(self, file: str) -> Path | None:
        """Where in the repository a file of the present code belongs. None for any other."""
        path = Path(os.path.realpath(file))
        if path.is_relative_to(self._tree) or path.is_relative_to(_LIBRARY):
            return None
        for installed, source in self._copies.items():
            if path.is_relative_to(installed):
                return source / path.relative_to(installed)
        if not path.is_relative_to(self._repository):
            return None
        inside = path.relative_to(self._repository)
        prefixes = (Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
        in_python = any(
            self._repository in prefix.parents and path.is_relative_to(prefix)
            for prefix in prefixes
        )
        return None if in_python or is_installed(inside) else inside

    def moved(self, file: str) -> str:
        """The same file at the ref, or the path itself if it is not part of the project."""
        inside = self.relative(file)
        return file if inside is None else str(self._tree / inside)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = self._ask_others(name, path, target) or self._generated(name, path)
        if spec is None or not spec.has_location or spec.origin is None:
            return spec
        inside = self.relative(spec.origin)
        if inside is None:
            return spec
        # Look by name, because a module may have been a package at the ref.
        folder = self._tree / inside.parents[0 if spec.submodule_search_locations is None else 1]
        at_ref = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
        if (self._tree / inside).is_file():
            at_ref = importlib.util.spec_from_file_location(name, self._tree / inside)
        is_linked = at_ref is not None and self.relative(at_ref.origin or self._tree.name) == inside
        if at_ref is not None and at_ref.has_location and not is_linked:
            if path is None and str(folder) not in sys.path:
                sys.path.insert(0, str(folder))  # spawned workers get sys.path but not this finder
            return at_ref
        if inside.as_posix() in self._own_files:
            raise ModuleNotFoundError(f"No module named {name!r} at the ref", name=name)
        self._borrowed[Path(spec.origin).resolve()] = inside.as_posix()
        return spec

    def _ask_others(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> importlib.machinery.ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                return spec
        return None

    def _generated(
        self, name: str, path: Sequence[str] | None
    ) -> importlib.machinery.ModuleSpec | None:
        """A module that git does not hold, such as `_version.py` or a compiled extension."""
        places = []
        for folder in map(Path, sys.path if path is None else path):
            if folder.is_relative_to(self._tree):
                inside = folder.relative_to(self._tree)
                places.append(str(self._repository / inside))
                places += [
                    str(installed / inside.relative_to(source))
                    for installed, source in self._copies.items()
                    if inside.is_relative_to(source)
                ]
        spec = importlib.machinery.PathFinder.find_spec(name, places)
        inside_now = self.relative(spec.origin) if spec and spec.origin else None
        return spec if inside_now and inside_now.as_posix() not in self._own_files else None

    def audit(self) -> dict[str, list[str]]:
        """The files of the present code that this process has loaded, on purpose and otherwise."""
        strays = set()
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            inside = self.relative(file) if isinstance(file, str) and os.path.isabs(file) else None
            if inside and Path(str(file)).resolve() not in self._borrowed:
                strays.add(inside.as_posix())
        return {"strays": sorted(strays), "borrowed": sorted(self._borrowed.values())}
