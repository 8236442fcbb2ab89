"""Tells whether another program has written to a file during the time that the script did."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections import Counter

_CLOSED_AFTER_WRITING = 0x8  # from sys/inotify.h
_EVENT = struct.Struct("iIII")


class Closings:
    """Linux reports each closing of a file that was open for writing, but not who closed it.

    So they are counted against the script's openings, and any surplus is another program's.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        is_linux = sys.platform == "linux"
        self._events = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if is_linux else -1
        self._watches: dict[int, int] = {}
        self._surplus: Counter[int] = Counter()

    def script_opens(self, path: str, inode: int) -> None:
        if self._events >= 0:
            # The kernel merges like events in a row, so the folder's are put between them.
            _, watch = (
                self._libc.inotify_add_watch(self._events, os.fsencode(each), _CLOSED_AFTER_WRITING)
                for each in (os.path.dirname(path), path)
            )
            self._watches[inode] = watch
            self._surplus[watch] -= 1

    def has_another_writer(self, inode: int) -> bool:
        with contextlib.suppress(OSError):  # there are no more events
            while data := os.read(self._events, 1 << 16):
                at = 0
                while at < len(data):
                    watch, kinds, _, name_length = _EVENT.unpack_from(data, at)
                    self._surplus[watch] += bool(kinds & _CLOSED_AFTER_WRITING)
                    at += _EVENT.size + name_length
        return inode in self._watches and self._surplus[self._watches[inode]] > 0

    def forget(self, inode: int) -> None:
        """The other program's version has become the original."""
        self.has_another_writer(inode)
        self._surplus.pop(self._watches.pop(inode, -1), None)
