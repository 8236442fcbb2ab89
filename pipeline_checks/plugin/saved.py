"""`--pipeline-compare`: each variant's speed-up over its baseline, against a saved run's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import pytest

from pipeline_checks.core import events
from pipeline_checks.core.display import count, listing, one_line
from pipeline_checks.core.findings import Finding
from pipeline_checks.plugin import results, stored
from pipeline_checks.plugin.changes import Changes
from pipeline_checks.timing.results import Comparison, slowdown_settled, undecided
from pipeline_checks.timing.statistics import Estimate


class SavedRun:
    """Registered as `pipeline-saved`."""

    def __init__(self, config: pytest.Config) -> None:
        self._name = config.option.pipeline_compare
        try:
            self._rows = stored.read(config.invocation_params.dir / os.path.expanduser(self._name))
        except stored.DamagedError as error:
            raise pytest.UsageError(
                one_line(
                    f"--pipeline-compare: {self._name} {error}. "
                    "Pass a file written by --benchmark-json or --benchmark-save."
                )
            ) from None
        self._seen: set[str] = set()

    def judge(
        self, comparison: Comparison, row_names: Mapping[str, str], tolerance: float
    ) -> Changes | None:
        """Take the rounds needed to compare with the saved speed-ups, and say what changed."""
        earlier: dict[str, Estimate] = {}
        for name, row_name in row_names.items():
            row = self._rows.get(row_name)
            if row is None:
                events.note(f"{name!r} is not in {self._name}.")
            elif row.baseline != comparison.baseline and name != comparison.baseline:
                message = (
                    f"{name!r} was not compared: its baseline is {comparison.baseline!r} now, "
                    f"and {row.baseline!r} in {self._name}."
                )
                undecided(Finding("undecided", message, fix="save a new run."))
            elif row.speedup is not None and name != comparison.baseline:
                earlier[name] = row.speedup
        if not earlier:
            return None
        comparison._refine(
            lambda now: all(
                slowdown_settled(now[name].over(then), tolerance) for name, then in earlier.items()
            )
        )
        now = {name: comparison._estimate(name) for name in earlier}
        return Changes(
            f"in {self._name}",
            tolerance,
            {name: now[name].over(then) for name, then in earlier.items()},
            {name: [f"{run[name].value:.2f}x" for run in (earlier, now)] for name in earlier},
            cause=f"Speeds are relative to {comparison.baseline!r}, which may have become faster.",
        )

    def judge_alone(self) -> None:
        text = f"not compared with {self._name}: a pipeline timed alone has no baseline."
        events.note(text)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for record in results.records_of(report):
            self._seen.update(row["owner"]["fullname"] for row in record.get("benchmarks", ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if absent := [name for name in self._rows if name not in self._seen]:
            text = f"{count(len(absent), 'row')} of {self._name} did not run: {listing(absent)}"
            terminalreporter.line(one_line(f"--pipeline-compare: {text}"), yellow=True)
