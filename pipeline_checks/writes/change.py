"""A change that a process is about to make to the file system."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
"""Opening a file with none of these flags changes nothing."""


class Action(enum.Enum):
    CREATE = enum.auto()
    """Make a file, folder or symbolic link. Nothing that is already there is changed."""
    WRITE = enum.auto()
    """Open a file to change it in place, and make it if it is missing."""
    OVERWRITE = enum.auto()
    """The same, but the file is emptied first."""
    METADATA = enum.auto()
    """Change the mode, owner, times or extended attributes."""
    REMOVE = enum.auto()
    MOVE = enum.auto()
    LINK = enum.auto()
    CREATE_WITH_PREFIX = enum.auto()
    """Code that cannot be watched is going to make files whose names start with the path."""


class Change(NamedTuple):
    action: Action
    path: str
    """Absolute, with its symbolic links not yet resolved."""
    target: str = ""
    """The new name, for a move or a hard link."""
    follows: bool = False
    """Whether a symbolic link at the end of `path` is followed."""


IsDone = Callable[[], bool]
"""Tells whether a call that was allowed to go on has been carried out."""


class SkipCall(Exception):
    """Raised by a handler: the call is to succeed without doing anything."""


def of_opening(path: str, flags: int) -> Change:
    """What `open` does with these flags, of which at least one is for writing."""
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return Change(Action.CREATE, path)
    action = Action.WRITE if flags & (os.O_WRONLY | os.O_RDWR) else Action.CREATE
    action = Action.OVERWRITE if flags & os.O_TRUNC else action
    return Change(action, path, follows=not flags & os.O_NOFOLLOW)


def resolved(path: str, follows: bool = False) -> str:
    """The name that the system will act on."""
    folder, name = os.path.split(path.rstrip("/") or "/")
    if follows or name in (".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def with_folders(path: str) -> Iterator[str]:
    """The path, and then each folder above it."""
    yield path
    while path != (path := os.path.dirname(path)):
        yield path


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
