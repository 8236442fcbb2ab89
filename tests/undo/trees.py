"""Random trees of files, random changes to them, and a way to compare two trees."""

import contextlib
import hashlib
import os
import random
import shutil
import stat
from pathlib import Path

NAMES = ["a", "b", "c", "d", "a/a", "a/b", "a/c", "b/a", "b/b", "a/a/a", "a/a/b", "é \n\udcff"]
BIG = 1 << 20  # from this size on, a file is set aside and not copied before it is emptied


def snapshot(top, times=True):
    """Each path's kind, mode, content and time, and which paths are hard links to one file."""
    found, first_names = {}, {}
    for folder, folders, files in os.walk(top):
        folders.sort()
        for name in sorted(folders + files):
            path = os.path.join(folder, name)
            status, key = os.lstat(path), os.path.relpath(path, top)
            if stat.S_ISLNK(status.st_mode):
                found[key] = ["link", os.readlink(path)]
            elif stat.S_ISREG(status.st_mode):
                content = hashlib.md5(Path(path).read_bytes()).hexdigest()
                same_as = first_names.setdefault(status.st_ino, key)
                found[key] = [oct(status.st_mode), content, same_as, times and status.st_mtime_ns]
            else:
                found[key] = [oct(status.st_mode)]
    return found


def _write(path, mode, data, at=0):
    with open(path, mode) as file:
        file.seek(at)
        file.write(data)


def change(top, seed, steps):
    """Many of the calls fail, as they would in a script that ignores errors."""
    rng = random.Random(seed)
    for _ in range(steps):
        one, other = (os.path.join(top, rng.choice(NAMES)) for _ in range(2))
        data = rng.randbytes(rng.choice([0, 3, 50])) * rng.choice([1] * 9 + [BIG // 40])
        mode = rng.choice([0o755, 0o700, 0o555, 0o750])
        call, *arguments = rng.choice(
            [
                *[(_write, one, "wb", data), (os.mkdir, one)] * 3,
                (_write, one, "ab", data),
                (_write, one, "r+b", data, 2),
                (_write, one, "xb", data),
                (os.truncate, one, 1),
                (os.rename, one, other),
                (os.replace, one, other),
                (os.link, one, other),
                (os.symlink, os.path.relpath(one, os.path.dirname(other)), other),
                (os.remove, one),
                (os.rmdir, one),
                (shutil.rmtree, one),
                (shutil.copy2, one, other),
                (os.chmod, one, mode),
                (os.utime, one, (5, 5)),
            ]
        )
        # A relative link that has been moved up may lead out of the tree.
        if all(os.path.realpath(each).startswith(f"{top}/") for each in (one, other)):
            with contextlib.suppress(OSError):
                call(*arguments)


def plant(top, seeds):
    for seed in seeds:
        os.mkdir(folder := os.path.join(top, str(seed)))
        change(folder, f"plant {seed}", 60)
        for inner, _, _ in os.walk(folder):
            os.chmod(inner, 0o755)


def disturb(top, seeds):
    """Each tree's sequence of changes stops at a point of its own."""
    for seed in seeds:
        change(os.path.join(top, str(seed)), seed, random.Random(seed).randrange(1, 80))
