"""Starts the other process, talks to it, and makes sure that it ends."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from pipeline_checks.plugin.against.links import CopyOnWrite
from pipeline_checks.plugin.against.peer import GRACE_SECONDS, last_line
from pipeline_checks.writes.monitor import Monitor


class EndedError(Exception):
    """The other process has nothing more to time."""

    def __init__(self, reason: str, *, new: bool = False, error: str = "") -> None:
        super().__init__(reason)
        self.new = new
        self.error = error or reason


class Process:
    def __init__(
        self,
        orders: Mapping[str, Any],
        cwd: Path,
        scratch: Path,
        patience: float,
        files: CopyOnWrite,
    ) -> None:
        self._monitor = Monitor(files.before)
        self._has_stopped = False
        writes = self._monitor.their_socket
        self._patience = patience
        self.scratch = scratch
        self._log = scratch / "log"
        self._replies: queue.Queue[dict[str, Any]] = queue.Queue()
        (scratch / "orders").write_bytes(pickle.dumps({**orders, "writes": writes.fileno()}))
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_XDIST_", "PYTEST_ADDOPTS", "COV_CORE_"))
        }
        environment |= {"PWD": str(cwd), "PYTHONDONTWRITEBYTECODE": "1"}
        with writes, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.peer", str(scratch / "orders")],
                cwd=cwd,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                pass_fds=[writes.fileno()],
                start_new_session=True,  # Ctrl-C comes to us, and we stop it in good order
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._guard = threading.Thread(target=self._answer_writes, daemon=True)
        self._guard.start()

    def _answer_writes(self) -> None:
        with contextlib.closing(self._monitor):
            while not self._has_stopped:
                self._monitor.serve(0.1)

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # printed before it took its streams over
                    if isinstance(reply := json.loads(line), dict):
                        self._replies.put(reply)

    def tell(self, do: str, **details: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # `hear` says why it has gone
            self._process.stdin.write(json.dumps({"do": do, **details}).encode() + b"\n")

    def hear(self) -> dict[str, Any]:
        give_up = time.monotonic() + self._patience
        while True:
            status = self._process.poll()
            try:
                reply = self._replies.get(timeout=0.5)
            except queue.Empty:
                if status is not None:
                    reason = f"its process ended with status {status}"
                    raise EndedError(reason, error=self._log.read_text(errors="replace")) from None
                if time.monotonic() > give_up:
                    raise EndedError(f"it gave no answer in {self._patience:.0f} s") from None
                continue
            if "ended" not in reply:
                return reply
            log = self._log.read_text(errors="replace")
            reason, error = reply["reason"] or last_line(log), reply.get("error") or log
            raise EndedError(reason, new=reply["ended"] == "new", error=error)

    def ask(self, do: str, **details: Any) -> dict[str, Any]:
        self.tell(do, **details)
        return self.hear()

    def stop(self) -> None:
        """Let the test's fixtures clean up, then end whatever is left of it and its children."""
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
        try:
            self.tell("stop")
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            assert self._process.stdin is not None
            self._process.stdin.close()
            self._has_stopped = True
            self._listener.join(1)
            self._guard.join(1)
