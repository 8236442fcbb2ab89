"""The line from a watched process, and from all its threads and workers, to the one that watches.

They share one socket. Over it, each question sends a new socket of its own that already holds the
question. So answers cannot get mixed up, and the watching process never waits for half a message.
"""

from __future__ import annotations

import os
import socket
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

QUESTION, LISTENER = b"?", b"L"


class Channel:
    """The watched process's end."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)

    def ask(self, topic: str, *details: Any) -> Any:
        """Wait for the answer, and raise it if it is an error."""
        ours, theirs = Pipe()
        with ours, theirs:
            ours.send((topic, *details))
            socket.send_fds(self.socket, [QUESTION], [theirs.fileno()])
            answer = self._answer(ours)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _answer(self, ours: Connection) -> Any:
        if ours not in wait([ours, self.socket]):
            raise BrokenPipeError("pipeline-checks has ended")
        return ours.recv()

    def hand_over(self, listener: int) -> None:
        socket.send_fds(self.socket, [LISTENER], [listener])
        os.close(listener)

    def wait_until_closed(self) -> None:
        """Nothing is ever sent this way, so this returns when the other process has ended."""
        self.socket.recv(1, socket.MSG_PEEK)
