"""One line of progress for a long read or measurement."""

from __future__ import annotations

import contextlib
import os
import sys
import time

QUIET_SECONDS = 3.0
_EVERY_SECONDS = 0.25
_LOG_SECONDS = 10
_CLEAR = "\r\x1b[K"

in_logs = False
"""Whether to write a line now and then where there is no terminal. The command sets this."""


def _open_terminal() -> int | None:
    if os.environ.get("CI") or os.environ.get("TERM") == "dumb":
        return None
    if "PYTEST_XDIST_WORKER" in os.environ:  # several would write over each other
        return None
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if sys.stderr.isatty():
            return os.dup(sys.stderr.fileno())
        if "PYTEST_CURRENT_TEST" in os.environ:  # pytest has captured stderr
            return os.open("/dev/tty", os.O_WRONLY)
    return None


class Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS
        self._terminal: int | None = None

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, text: str) -> None:
        now = time.monotonic()
        if self._terminal is None:
            self._terminal = _open_terminal()
            if self._terminal is None:
                self._due = now + _LOG_SECONDS if in_logs else float("inf")
                if in_logs:
                    print(f"pipeline-checks: {text}", file=sys.stderr, flush=True)
                return
            os.write(self._terminal, b"\n")  # keep off the line that pytest is writing
        self._due = now + _EVERY_SECONDS
        os.write(self._terminal, f"{_CLEAR}{text}, {now - self._start:.0f} s".encode())

    def close(self) -> None:
        if self._terminal is not None:
            os.write(self._terminal, _CLEAR.encode())
            os.close(self._terminal)
            self._terminal = None
