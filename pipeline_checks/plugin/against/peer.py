"""The other process: runs one test at the ref, and makes a pass whenever it is asked to.

It reads its orders from a file, and speaks JSON lines on what were its standard streams.
"""

from __future__ import annotations

import _thread
import json
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline_checks.plugin.against.imports import Redirect
from pipeline_checks.writes import monitor

GRACE_SECONDS = 10
"""How long the test's fixtures get to clean up."""


class Peer:
    """Registered as `pipeline-peer`."""

    __name__ = "pipeline-peer"

    def __init__(self, orders: Mapping[str, Any], redirect: Redirect) -> None:
        self._orders = orders
        self._redirect = redirect
        self._requests: queue.Queue[dict[str, Any]] = queue.Queue()
        self._input = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115
        self._output = open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.ending: dict[str, Any] = {"ended": "broken", "reason": ""}
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._input:
            if (request := json.loads(line))["do"] == "stop":
                break
            self._requests.put(request)
        # Told to stop, or the first process is gone.
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:  # a real signal also ends a sleep
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        self._requests.put({"do": "next"})
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    def say(self, message: Mapping[str, Any]) -> None:
        self._output.write(json.dumps(message).encode() + b"\n")

    def serve(self, runners: Mapping[str, Any]) -> None:
        """Stand in for one call of `pipeline_benchmark`."""
        self.say({"variants": {name: [r.samples, r.whole] for name, r in runners.items()}})
        while (request := self._requests.get())["do"] != "next":
            if request["do"] == "audit":
                self.say(self._redirect.audit())
            elif request["do"] == "observe":
                recording = runners[request["variant"]].observe().recording
                Path(request["file"]).write_bytes(pickle.dumps(recording))
                self.say({})
            elif request["do"] == "signature":
                self.say({"signature": runners[request["variant"]].signature()})
            else:
                self.say({"round": runners[request["variant"]].round(request["samples"])})

    def pytest_configure(self, config: Any) -> None:
        for name, value in self._orders["options"].items():
            if hasattr(config.option, name):
                setattr(config.option, name, pickle.loads(value))

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if item.nodeid == self._orders["test"]]
        if not self.ending["reason"]:
            self.ending["ended"] = "new"

    def pytest_collectreport(self, report: Any) -> None:
        self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed and not self.ending["reason"]:
            crash = getattr(report.longrepr, "reprcrash", None)
            if report.skipped and isinstance(report.longrepr, tuple):
                reason = report.longrepr[2]
            elif crash:
                reason = crash.message.partition("\n")[0]
            else:
                reason = last_line(report.longreprtext)
            self.ending = {"ended": "broken", "reason": reason, "error": report.longreprtext}


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].removeprefix("E ").strip()


def main() -> None:
    orders = pickle.loads(Path(sys.argv[1]).read_bytes())
    monitor.attach(orders["writes"], is_timed=True)
    redirect = Redirect(
        Path(orders["repository"]), Path(orders["tree"]), orders["copies"], orders["own_files"]
    )
    sys.path[:] = [redirect.moved(entry) for entry in orders["path"]]
    if entries := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(redirect.moved, entries.split(os.pathsep)))
    sys.meta_path.insert(0, redirect)
    peer = Peer(orders, redirect)

    import pytest

    # Assertion rewriting is off, because its finder would go in front of ours.
    pytest.main(["--assert=plain", *map(str, orders["arguments"])], plugins=[peer])
    peer.say(peer.ending)


if __name__ == "__main__":
    main()
