"""Exceptions that cross from signal handlers: ours into a pipeline, and PyTorch's out of it."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

_SIGNAL = getattr(signal, "SIGCHLD", None)
_LOOKS = 8  # a pipeline has installed its handler by its first batch


def raise_in_thread(ident: int, error: type[BaseException]) -> None:
    """Python raises it at the thread's next instruction, so a wait has to be woken for that.

    Events, queues, semaphores and futures all wait in `Condition.wait`, on a lock of their own.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(error))
    frame = sys._current_frames().get(ident)
    if frame is not None and frame.f_code is threading.Condition.wait.__code__:
        with contextlib.suppress(KeyError, RuntimeError):  # it is not waiting just now
            frame.f_locals["waiter"].release()


def raise_in_handlers(
    frame: types.FrameType | None, error: type[BaseException], up_to: types.CodeType
) -> Any:
    """Raise `error` at the next line that these frames run, which is that of their `except:`.

    This takes the place of any debugger or coverage tool, whose trace function it returns.
    """

    def raise_at_next_line(_: types.FrameType, event: str, __: Any) -> Any:
        if event == "line":
            raise error
        return raise_at_next_line

    while frame is not None and frame.f_code is not up_to:
        frame.f_trace, frame = raise_at_next_line, frame.f_back
    theirs = sys.gettrace()
    sys.settrace(lambda *_: None)
    return theirs


class ChildErrors:
    """Holds such an error back while our own code runs, until the pipeline's next turn."""

    def __init__(self, pipeline_is_running: Callable[[], bool]) -> None:
        self._pipeline_is_running = pipeline_is_running
        self._looks_left = _LOOKS
        self._ours: Any = None
        self._theirs: Any = None
        self._held: Exception | None = None

    def watch(self) -> None:
        """Stand in front of the handler that the pipeline has installed. Main thread only."""
        if not (_SIGNAL and self._looks_left):
            return
        self._looks_left -= 1
        if (theirs := signal.getsignal(_SIGNAL)) is self._ours or not callable(theirs):
            return

        def handler(*given: Any) -> None:
            try:
                theirs(*given)
            except Exception as error:
                if self._ours is None or self._pipeline_is_running():
                    raise
                self._held = error

        self._ours, self._theirs = handler, theirs
        signal.signal(_SIGNAL, handler)

    def raise_held(self) -> None:
        error, self._held = self._held, None
        if error is not None:
            raise error

    def close(self) -> None:
        if _SIGNAL and self._ours and signal.getsignal(_SIGNAL) is self._ours:
            signal.signal(_SIGNAL, self._theirs)
        self._ours = None
