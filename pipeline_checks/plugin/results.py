"""Carries what tests publish to the process that reports, and sums it up in the terminal.

Each result becomes a record: a dict of built-in types with a `kind`. The records of one phase
of a test travel as one JSON string on its report, which xdist can always send.
"""

from __future__ import annotations

import json
from collections.abc import Generator
from typing import Any

import pytest

from pipeline_checks import events

Record = dict[str, Any]


def to_record(result: Any) -> Record:
    """A dict is a record already, and a result with `_record_()` makes its own."""
    if isinstance(result, dict):
        return result
    if hasattr(result, "_record_"):
        return result._record_()
    if hasattr(result, "findings"):
        findings, unchecked = map(str, result.findings), map(str, result.unchecked)
        return {"kind": "report", "findings": list(findings), "unchecked": list(unchecked)}
    return note(str(result))


def note(text: str) -> Record:
    """A record that is one line in the summary."""
    return {"kind": "note", "notes": [text]}


def records_of(report: pytest.TestReport) -> list[Record]:
    return json.loads(getattr(report, "pipeline_records", "[]"))


class Results:
    """Registered as `pipeline-results`."""

    def __init__(self, config: pytest.Config) -> None:
        self.by_test: dict[str, list[Record]] = {}
        """Every record so far, by node id. Under xdist the controller has them all."""
        self._config = config
        self._published: list[object] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        listener = self._published.append
        events.listeners.append(listener)
        try:
            return (yield)
        finally:
            events.listeners.remove(listener)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._published:
            # Results are read only now, because an assertion can add rounds to a comparison.
            records = [to_record(result) for result in self._published]
            report.pipeline_records = json.dumps(records, default=_built_in)
            self._published.clear()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if records := records_of(report):
            self.by_test.setdefault(report.nodeid, []).extend(records)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self.by_test:
            return
        from pipeline_checks.display import one_line

        tables = not self._config.getoption("benchmark_quiet", False)
        shown = {
            test: [line for record in records for line in _lines(record, tables)]
            for test, records in self.by_test.items()
        }
        if any(shown.values()):
            terminalreporter.section("pipeline checks")
        for test, lines in shown.items():
            if lines:
                terminalreporter.line(one_line(test), bold=True)
                for line in lines:
                    terminalreporter.line(f"  {one_line(line)}")


def _lines(record: Record, tables: bool) -> list[str]:
    from pipeline_checks.display import Table

    lines = []
    if tables and "header" in record:
        lines = [record["title"], *Table(record["header"], record["rows"]).text().split("\n")]
    unchecked = [f"unchecked {item}" for item in record.get("unchecked", ())]
    return [*lines, *record.get("notes", ()), *unchecked]


def _built_in(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
