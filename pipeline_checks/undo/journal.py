"""The record on disk of what scripts have changed, which outlives a killed run.

All of a user's runs on one file system share one journal, so a file that two of them change has one
original. It is a file of JSON lines that is only appended to, and the last line on a path counts.
Locks on its bytes, which the system frees when a process dies, tell which runs are alive.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline_checks.undo import stores
from pipeline_checks.undo.original import Original, inode_of, lstat

Stamp = list[int]
"""A file's size, time of last change and inode. It is empty if there is no file."""

_MUTEX = 0  # the byte that is locked for each transaction; each run locks the byte of its number


def stamp_of(path: str) -> Stamp:
    if (found := lstat(path)) is None:
        return []
    is_folder = stat.S_ISDIR(found.st_mode)
    return [-1, 0, 0] if is_folder else [found.st_size, found.st_mtime_ns, inode_of(found)]


class Entry(NamedTuple):
    """One path that a script has touched."""

    path: str
    kept: str | None
    """Where its original is. None if the path is new."""
    runs: list[int]
    """The runs that have touched it, or something in it. The last one to end puts it back."""
    writers: list[int]
    """Those of them whose scripts may still be writing to it."""
    stamp: Stamp
    """How it was when last seen. With no writers, any difference is someone else's doing."""
    seen: float
    """When that was."""
    made: float
    """When it was first touched."""
    stays: bool | Stamp = False
    """Whether a new path is left in place. With a stamp, it is only if it still has that stamp."""
    spoils: str | None = None
    """A folder whose new files are all removed because of this path."""
    is_shared: bool = False
    """Whether more than one run has written to it."""

    @property
    def original(self) -> Original | None:
        return Original(self.kept) if self.kept else None


class Run(NamedTuple):
    folders: list[str]
    """The working folder and the script's. The next run in either finishes a killed run's job."""
    scratch: str
    """Its own temporary folder."""


class Journal:
    def __init__(self, run: Run) -> None:
        self._path = os.path.join(stores.store_for(run.folders[0]), "journal")
        self.entries: dict[str, Entry] = {}
        self.runs: dict[int, Run] = {}
        self._stores: set[str] = set()
        self._name = ""
        """Names this journal's folder in each store, which other journals may use too."""
        self._read_to = 0
        self.me = 1 + secrets.randbelow(1 << 30)
        while not self._open():
            pass
        with self.transaction():
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self.me)
            self._append("name", self._name or secrets.token_hex(4))
            self._append("run", self.me, run)

    def _open(self) -> bool:
        """Open and lock the file. False if a run that was ending has removed or replaced it."""
        try:
            stores.make(os.path.dirname(self._path))
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        except FileNotFoundError:
            return False
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _MUTEX)
        if (found := lstat(self._path)) and os.path.samestat(found, os.fstat(self._file)):
            return True
        os.close(self._file)
        return False

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep other runs out, and read what they have added."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _MUTEX)
        try:
            if (end := os.fstat(self._file).st_size) > self._read_to:
                *lines, torn = os.pread(self._file, end - self._read_to, self._read_to).split(b"\n")
                for line in lines:
                    with contextlib.suppress(ValueError):  # zeros that a power cut has left
                        self._apply(*json.loads(line))
                self._read_to = end - len(torn)
                os.ftruncate(self._file, self._read_to)
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _MUTEX)

    def _apply(self, kind: str, key: Any, value: Any = None) -> None:
        match kind:
            case "entry":
                self.entries[key[0]] = Entry(*key)
            case "done":
                self.entries.pop(key, None)
            case "run":
                self.runs[key] = Run(*value)
            case "ended":
                self.runs.pop(key, None)
            case "store":
                self._stores.add(key)
            case "name":
                self._name = key

    def _append(self, *record: Any) -> None:
        """The record counts here even if the disk is full, so this run can still undo its work."""
        self._apply(*record)
        line = json.dumps(record).encode() + b"\n"
        if os.write(self._file, line) < len(line):
            os.ftruncate(self._file, self._read_to)
            raise OSError(errno.ENOSPC, "the disk that holds the journal is full")
        self._read_to += len(line)

    def put(self, entry: Entry) -> None:
        self._append("entry", entry)

    def drop(self, path: str) -> None:
        self._append("done", path)

    def end(self, run: int) -> None:
        self._append("ended", run)

    def is_alive(self, run: int) -> bool:
        if run == self.me:
            return True
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, run)
        except OSError:
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, run)
        return False

    def store_for(self, path: str) -> str:
        """The folder for this path's original. `make_store` makes it."""
        return os.path.join(stores.store_for(os.path.dirname(path)), self._name)

    def make_store(self, path: str) -> str:
        if (store := self.store_for(path)) not in self._stores:
            self._append("store", store)
        if not os.path.isdir(store):
            stores.make(os.path.dirname(store))
            os.mkdir(store)
        return store

    def close(self) -> None:
        """The last run to leave removes the journal and the stores, if no job is left undone."""
        with self.transaction(), contextlib.suppress(OSError):
            if not any(self.is_alive(run) for run in self.runs if run != self.me):
                self._shorten() if self.entries or self.runs else self._remove()
        os.close(self._file)

    def _shorten(self) -> None:
        records: list[Any] = [("name", self._name), *(("store", each) for each in self._stores)]
        records += [("run", *each) for each in self.runs.items()]
        records += [("entry", each) for each in self.entries.values()]
        with open(f"{self._path}.new", "w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        os.replace(file.name, self._path)

    def _remove(self) -> None:
        for store in self._stores:
            shutil.rmtree(store, ignore_errors=True)
        os.unlink(self._path)
        for folder in {os.path.dirname(each) for each in (*self._stores, self._path)}:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
