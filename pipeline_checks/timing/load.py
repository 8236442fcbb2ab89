"""How much other processes got in the way of a round. It explains most of the noise on CI."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import time
from typing import NamedTuple

import psutil

_MOST_LOST = 0.9


class Round(NamedTuple):
    seconds: float
    """Of a whole pass, measured or worked out from a part of one."""
    delay: float = 0.0
    """The logarithm of the factor by which waiting for a core stretched its threads' work."""
    others: float = 0.0
    """How many cores other processes kept busy."""


def _threads(process: int) -> dict[str, tuple[int, int]]:
    """Each thread's nanoseconds on a core and in the queue for one. Only Linux tells them."""
    found = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{process}/task"):
            path = f"/proc/{process}/task/{thread}/schedstat"
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                running, waiting, _ = file.read().split()
                found[thread] = int(running), int(waiting)
    return found


class Meter:
    """It starts when it is made. Where the system does not tell, it finds no load."""

    def __init__(self) -> None:
        self._threads, self._ended, self._idle, self._start = self._read()

    @staticmethod
    def _read() -> tuple[dict[str, tuple[int, int]], float, float, float]:
        threads = _threads(os.getpid())
        for worker in multiprocessing.active_children():
            threads |= _threads(worker.pid or 0)
        own, system = os.times(), psutil.cpu_times()
        idle = system.idle + getattr(system, "iowait", 0)
        return threads, own.children_user + own.children_system, idle, time.perf_counter()

    def round(self, seconds: float) -> Round:
        threads, ended, idle, now = self._read()
        running = waiting = 0.0
        for thread, (ran, waited) in threads.items():
            before = self._threads.get(thread, (0, 0))
            running, waiting = (
                running + (ran - before[0]) / 1e9,
                waiting + (waited - before[1]) / 1e9,
            )
        if running <= 0:
            return Round(seconds)
        wall = now - self._start
        lost = min(waiting / (waiting + running), waiting / wall, _MOST_LOST)
        ours = running + ended - self._ended
        others = (psutil.cpu_count() or 1) - (idle - self._idle + ours) / wall
        return Round(seconds, -math.log1p(-lost), others)
