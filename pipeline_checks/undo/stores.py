"""Where originals are kept: one hidden folder on each file system, so that a link is enough."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from pathlib import Path

import psutil

NAME = f".pipeline-checks-undo-{os.getuid()}"


@functools.cache
def _mount_points() -> frozenset[str]:
    return frozenset(each.mountpoint for each in psutil.disk_partitions(all=True))


def _top(folder: Path) -> Path:
    """Links cannot leave a mount, even for another mount of the same disk."""
    return next(
        up for up in (folder, *folder.parents) if str(up) in _mount_points() or up.is_mount()
    )


@functools.lru_cache(1024)
def store_for(folder: str) -> str:
    """The store for a folder's files. It lies as far as it can from where the script looks.

    That is the home folder if it is on the same file system, or else the highest folder there that
    can be written. Failing both, originals are copied to the home or the temporary folder.
    """
    here, home = Path(folder), Path(os.path.realpath(os.path.expanduser("~")))
    top = _top(here)
    near = [up for up in (*reversed(here.parents), here) if up.is_relative_to(top)]
    places = [home, *near] if _top(home) == top else [*near, home]
    for place in (*places, Path(os.environ.get("TMPDIR") or "/tmp")):
        if os.access(place, os.W_OK | os.X_OK) and place.is_dir() and place != Path("/dev"):
            # Scripts that list or copy their working folder are used to leaving `.git` out.
            return str(place / ".git" / NAME if (place / ".git").is_dir() else place / NAME)
    raise PermissionError(errno.EACCES, "there is no folder in which to keep originals")


def holds(path: str) -> bool:
    """Whether the path is in a store, and not merely in the script's copy of one."""
    folder, found, _ = path.partition(f"/{NAME}")
    return bool(found) and store_for(folder or "/") == folder + found


def make(store: str) -> None:
    """In a folder that all users share, another could have put something in the store's place."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(store, 0o700)
    found, is_shared = os.lstat(store), os.stat(os.path.dirname(store)).st_mode & stat.S_ISVTX
    if not stat.S_ISDIR(found.st_mode) or (is_shared and found.st_uid != os.getuid()):
        raise PermissionError(errno.EACCES, f"{store} is not a folder of yours")
