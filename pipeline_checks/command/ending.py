"""How the command ends: the report on the terminal and in files, and the exit status."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from pipeline_checks.core import events
from pipeline_checks.core.display import one_line, plain
from pipeline_checks.core.findings import Finding
from pipeline_checks.core.settings import Settings
from pipeline_checks.report import files, publishing
from pipeline_checks.report.result import Report
from pipeline_checks.report.run import Entry, Run

CLEAN, FINDINGS, FAILED = range(3)


class Outcome:
    def __init__(
        self, name: str, paths: Sequence[Path], settings: Settings, strict: bool, samples: bool
    ) -> None:
        self._name, self._paths, self._settings, self._strict = name, paths, settings, strict
        self._published: list[Any] = []
        events.listeners.append(self._published.append)
        publishing.want(any(map(files.is_page, paths)), samples)

    def tell(self, report: Report | None, failure: str, notes: Sequence[str]) -> int:
        """Print and write the report, and give the exit status."""
        shown, stale = report or Report([]), list[str]()
        if report is not None:
            found = {self._name: [finding.code for finding in report.ignored]}
            stale = [*self._settings.unused(found, everything_ran=False)]
        shown = dataclasses.replace(shown, notes=[*shown.notes, *stale, *notes])
        failures = [*shown.findings, *(shown.warnings if self._strict else ())]
        status = FAILED if failure else FINDINGS if failures else CLEAN
        _flush()
        if report is not None:
            _say(sys.__stdout__, f"\npipeline-checks: {one_line(self._name)}: {shown!r}")
        if failure:
            _say(
                sys.__stderr__,
                "\n".join([f"pipeline-checks: {failure}", *([] if report else notes)]),
            )
        for path in self._paths:
            try:
                files.write(path, self._text(path, shown, failures, failure, status))
            except OSError as error:
                _say(sys.__stderr__, files.cannot_write(path, "--report", error))
                status = FAILED
            else:
                _say(sys.__stdout__, f"Report: {one_line(path)}")
        return status

    def _text(
        self, path: Path, report: Report, failures: list[Finding], failure: str, status: int
    ) -> str:
        if path.suffix.lower() == ".json":
            whole = {"script": self._name, "status": status, "error": failure or None}
            for kind in ("findings", "warnings", "ignored"):
                whole[kind] = [{**f._record_(), "stage": f.stage} for f in getattr(report, kind)]
            more = {"unchecked": [vars(each) for each in report.unchecked], "notes": report.notes}
            return json.dumps({**whole, **more}, indent=2, default=int) + "\n"
        records = [record for record in self._published if isinstance(record, dict)]
        outcome = ("passed", "failed", "error")[status]
        entry = Entry(self._name, outcome, failures, failure, [*records, report._record_()])
        text, problems = files.text_of(Run([entry], files.about()), path)
        for problem in problems:
            _say(sys.__stderr__, problem)
        return text


def _say(stream: Any, text: str) -> None:
    """The terminal may lack the letters of a file's name."""
    with contextlib.suppress(OSError, ValueError):
        stream.reconfigure(errors="backslashreplace")
        print(plain(text), file=stream, flush=True)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def stop(status: int) -> NoReturn:
    """End the process. No `except`, `finally` or exit handler gets to save a model."""
    _flush()
    for worker in multiprocessing.active_children():
        worker.terminate()
    os._exit(status)
