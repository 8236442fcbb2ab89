"""Ends the process when a reader that is stuck in native code would keep it alive."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Generator

import pytest


class Shutdown:
    def __init__(self) -> None:
        self._session: pytest.Session | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            deadline = sys.modules.get("pipeline_checks.reading.deadline")
            if self._session is not None and deadline is not None and deadline.abandoned():
                _exit(int(self._session.exitstatus))


def _exit(status: int) -> None:
    if sys.exception() is not None:  # how --benchmark-compare-fail, for one, fails a run
        traceback.print_exc()
        status = status or 1
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    os._exit(status)
