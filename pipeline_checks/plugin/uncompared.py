"""Says, before all other summaries, what a gate has failed to compare."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from pipeline_checks.core.display import one_line, plain
from pipeline_checks.plugin.results import Results


class Uncompared:
    """Registered as `pipeline-uncompared`."""

    def __init__(self, config: pytest.Config, results: Results) -> None:
        self._config, self._results = config, results

    def _of_kind(self, kind: str) -> list[tuple[str, dict[str, Any]]]:
        records = self._results.by_test.items()
        return [(test, each) for test, some in records for each in some if each["kind"] == kind]

    def _idle_gates(self) -> dict[str, bool]:
        """A line for each gate that compared nothing, and whether that fails a strict run."""
        option, lines = self._config.option, {}
        if hasattr(self._config, "workerinput") or option.collectonly:
            return {}
        saved = f"in {option.pipeline_compare}"
        compared = {record["earlier"] for _, record in self._of_kind("changes")}
        timed = bool(self._of_kind("benchmarks"))
        if option.pipeline_compare is not None and saved not in compared:
            lines[
                f"--pipeline-compare compared nothing: no row {saved} matches one of this run. "
                "A row is named by its test's path from pytest's root folder."
            ] = True
        if option.pipeline_against is not None and not compared - {saved}:
            why = "no benchmark could be run at the ref" if timed else "no pipeline benchmark ran"
            lines[f"--pipeline-against compared nothing: {why}."] = not timed
        return lines

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.pipeline_strict and any(self._idle_gates().values()):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        broken, idle = self._of_kind("uncompared"), self._idle_gates()
        if broken or idle:
            terminalreporter.section("pipeline checks: not compared", yellow=True, bold=True)
        for line in idle:
            terminalreporter.line(one_line(line), yellow=True)
        for test, record in broken:
            terminalreporter.line(one_line(test), bold=True)
            for line in (record["why"], *record["error"].strip().split("\n")):
                terminalreporter.line(f"  {plain(line)}")
        return (yield)
