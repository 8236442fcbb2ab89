"""The script's processes: which files they may be writing to, and ending them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterable

import psutil

from pipeline_checks.undo.original import inode_of

_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
_SECONDS_TO_DIE = 10


def written_by(processes: Iterable[psutil.Process], certainly: bool = False) -> set[int]:
    """The inodes of the files that they have open for writing.

    Only Linux tells how a file was opened. Elsewhere all open files count, unless `certainly`.
    """
    paths = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            modes = {(file.path, getattr(file, "mode", None)) for file in process.open_files()}
            paths |= {path for path, mode in modes if mode != "r" and (mode or not certainly)}
            paths |= set() if certainly else _mapped_for_writing(process)
    inodes = set()
    for path in paths:
        with contextlib.suppress(OSError):
            inodes.add(inode_of(os.stat(path)))
    return inodes


def _mapped_for_writing(process: psutil.Process) -> set[str]:
    """A file that is mapped into memory can be written after it has been closed."""
    with open(f"/proc/{process.pid}/maps", "rb") as maps:
        lines = [line.rstrip(b"\n") for line in maps if b" rw-s " in line]
    return {os.fsdecode(line.split(maxsplit=5)[-1]) for line in lines}


class Family:
    """The processes that this one starts from now on, and all that those start."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # a process whose parent has ended is then our child
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._me = psutil.Process()
        self._others = set(self._me.children(recursive=True))  # such as a shell's `>(tee log)`
        self._known: set[psutil.Process] = set()

    def members(self) -> set[psutil.Process]:
        found = {*self._known, *self._me.children(recursive=True)} - self._others
        self._known = set(filter(_is_running, found))
        return self._known

    def writing(self) -> set[int]:
        """A file can be handed to a new process during the look, so new ones are looked at too."""
        inodes, seen = set[int](), set[psutil.Process]()
        for _ in range(3):
            if not (new := self.members() - seen):
                break
            inodes |= written_by(new)
            seen |= new
        return inodes

    def kill(self) -> None:
        give_up = time.monotonic() + _SECONDS_TO_DIE
        while (members := self.members()) and time.monotonic() < give_up:
            for member in members:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            time.sleep(0.005)


def _is_running(process: psutil.Process) -> bool:
    """A process whose main thread has ended is shown as a zombie while other threads go on."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    except psutil.Error:
        return False
