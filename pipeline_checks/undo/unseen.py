"""Finds what has changed under a folder, for systems on which not every writer can be seen."""

from __future__ import annotations

import collections
import contextlib
import os
import time

from pipeline_checks.undo import stores

_MOST_SECONDS = 2  # the folder may hold a whole data set on a network drive
_SKIPPED = (stores.NAME, "__pycache__", "site-packages")

Listing = dict[str, tuple[int, int] | None]
"""The size and time of last change of each file in a folder, and None for each folder in it."""


def _listing(folder: str) -> Listing:
    found: Listing = {}
    with contextlib.suppress(OSError), os.scandir(folder) as inside:
        for each in inside:
            if each.is_dir(follow_symlinks=False):
                found[each.path] = None
                continue
            with contextlib.suppress(OSError):
                status = each.stat(follow_symlinks=False)
                found[each.path] = status.st_size, status.st_mtime_ns
    return {path: state for path, state in found.items() if not path.endswith(_SKIPPED)}


class Snapshot:
    """The folders nearest to the top come first, since models are seldom saved deep in the data."""

    def __init__(self, top: str) -> None:
        self._folders: dict[str, Listing] = {}
        waiting, stop = collections.deque([top]), time.monotonic() + _MOST_SECONDS
        while waiting and time.monotonic() < stop:
            self._folders[waiting[0]] = found = _listing(waiting[0])
            waiting.popleft()
            waiting.extend(path for path, state in found.items() if state is None)
        self.is_whole = not waiting

    def changes(self) -> list[str]:
        """What was changed, removed or made since. A new folder stands for all that it holds."""
        changed = set()
        for folder, then in self._folders.items():
            changed |= {path for path, _ in then.items() ^ _listing(folder).items()}
        return sorted(changed)
