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
    with contextlib.suppress(OSError):
        opened = os.open(folder, os.O_RDONLY)  # so that the folder's path is only looked up once
        try:
            for each in os.scandir(opened):
                try:
                    status = None if each.is_dir() else each.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                found[each.name] = status and (status.st_size, status.st_mtime_ns)
        finally:
            os.close(opened)
    for name in _SKIPPED:
        found.pop(name, None)
    return found


class Snapshot:
    """The folders nearest to the top come first, since models are seldom saved deep in the data."""

    def __init__(self, top: str) -> None:
        self._folders: dict[str, Listing] = {}
        waiting, stop = collections.deque([top]), time.monotonic() + _MOST_SECONDS
        while waiting and time.monotonic() < stop:
            if (folder := os.path.realpath(waiting.popleft())) in self._folders:
                continue
            self._folders[folder] = found = _listing(folder)
            waiting.extend(os.path.join(folder, name) for name in found if found[name] is None)
        self.is_whole = not waiting

    def changes(self) -> list[str]:
        """What was changed, removed or made since. A new folder stands for all that it holds."""
        changed = set()
        for folder, then in self._folders.items():
            if (now := _listing(folder)) != then:
                changed |= {os.path.join(folder, name) for name, _ in then.items() ^ now.items()}
        return sorted(path for path in changed if "/pipeline-checks-" not in path)  # our own
