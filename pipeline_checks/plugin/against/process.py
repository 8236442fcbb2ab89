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
import pytest

from pipeline_checks.plugin.against.checkout import Checkout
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


def orders(item: pytest.Item, made: Checkout) -> tuple[dict[str, Any], Path]:
    """What the other process needs to know, and the folder to start it in."""
    config = item.config

    def moved(path: Path) -> Path:
        path = path.resolve()
        inside = path.is_relative_to(made.repository)
        return made.tree / path.relative_to(made.repository) if inside else path

    arguments = [str(moved(item.path)), f"--rootdir={moved(config.rootpath)}"]
    if config.inipath is not None and moved(config.inipath).is_file():
        arguments += ["-c", str(moved(config.inipath))]
    for override in config.option.override_ini or ():
        arguments += ["-o", override]
    for plugin in config.option.plugins:
        arguments += ["-p", plugin]
    arguments += ["-o", "addopts=", "-o", f"cache_dir={made.scratch / 'cache'}"]
    arguments += [f"--import-mode={config.option.importmode}", "--benchmark-enable", "-q"]
    arguments += ["--benchmark-disable-gc"] if config.option.benchmark_disable_gc else []

    start = config.invocation_params.dir.resolve()
    cwd = moved(start) if start.is_relative_to(made.repository) else made.tree.parent
    cwd.mkdir(parents=True, exist_ok=True)
    return {
        "repository": str(made.repository),
        "tree": str(made.tree),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "arguments": arguments,
        "options": _project_options(config),
    }, cwd


class _Names:
    """Stands in for pytest's parser and for its groups, and notes the options that are added."""

    def __init__(self) -> None:
        self.added: set[str] = set()

    def addoption(self, *names: str, **_: Any) -> None:
        self.added.update(names)

    def __getattr__(self, _: str) -> Any:
        return lambda *_, **__: self


def _project_options(config: pytest.Config) -> dict[str, bytes]:
    """The values given to options that the project adds, such as `--data-dir`, pickled."""
    names, manager = _Names(), config.pluginmanager
    installed = [plugin for plugin, _ in manager.list_plugin_distinfo()]
    for hook in config.hook.pytest_addoption.get_hookimpls():
        if hook.plugin not in installed and not hook.function.__module__.startswith("_pytest."):
            hook.function(*({"parser": names, "pluginmanager": manager}[n] for n in hook.argnames))
    given = {}
    # pytest has no public list of the options.
    for group in (config._parser._anonymous, *config._parser._groups):
        for option in group.options:
            value = getattr(config.option, option.dest, None)
            if names.added & set(option.names()) and value != getattr(option, "default", None):
                with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                    given[option.dest] = pickle.dumps(value)
    return given
