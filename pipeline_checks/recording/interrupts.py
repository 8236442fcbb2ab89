"""Gets an exception into code that a signal's handler cannot reach, or that swallows it."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import types
from typing import Any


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
