"""PyTorch reports a dead worker from a signal handler, so its error can arise on any line."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

_SIGNAL = getattr(signal, "SIGCHLD", None)
_LOOKS = 8  # a pipeline has installed its handler by its first batch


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
