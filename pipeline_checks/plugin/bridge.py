"""Puts our rounds in pytest-benchmark's table and files. All use of its private parts is here."""

from __future__ import annotations

import json
import time
from types import SimpleNamespace
from typing import Any

import pytest

from pipeline_checks.core import events
from pipeline_checks.plugin import results, workers


def mark_used(benchmark: Any) -> None:
    """Silence the warning about a fixture that was never called."""
    benchmark._mode = benchmark._mode or "pipeline_benchmark"


def effort(benchmark: Any) -> tuple[int, float]:
    """The least rounds and the most seconds that the options and the marker ask for."""
    return benchmark._min_rounds, benchmark._max_time


def unsupported(benchmark: Any) -> str | None:
    """The setting of pytest-benchmark, as an option or a marker, that a pipeline cannot honour."""
    if benchmark.cprofile:
        return "cprofile, which sees neither workers nor native code; use pc.profile(pipeline)"
    if benchmark._timer is not time.perf_counter:
        return "another timer, since waiting and workers only show in time.perf_counter"
    return None


def disables_gc(benchmark: Any) -> bool:
    return benchmark._disable_gc


def row(benchmark: Any, suffix: str, rounds: Any, extra_info: dict[str, Any]) -> events.Record:
    """A row for the test that owns `benchmark`, in built-in types."""
    from pytest_benchmark.utils import safe_dumps

    described = {
        "name": benchmark.name + suffix,
        "fullname": benchmark.fullname + suffix,
        "group": benchmark.group or (benchmark.name if suffix.endswith("]") else None),
        "param": benchmark.param,
        "params": benchmark.params,
        "extra_info": {**benchmark.extra_info, **extra_info},
    }
    return {"owner": json.loads(safe_dumps(described)), "rounds": list(rounds)}


class Bridge:
    """Registered as `pipeline-bridge`. Rows reach it on test reports, with or without xdist."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker = hasattr(config, "workerinput")
        self._untimed = 0
        option = config.option
        self.enabled = not option.benchmark_disable or option.benchmark_enable
        if not self.enabled and (option.pipeline_against or option.pipeline_compare):
            raise pytest.UsageError(
                "--benchmark-disable leaves nothing to compare with a ref or a saved run; "
                "pass --benchmark-enable."
            )
        self.saving = bool(
            option.benchmark_json or option.benchmark_save or option.benchmark_autosave
        )
        # Under xdist pytest-benchmark turns itself off, warns, and refuses --benchmark-only.
        # It does the first quietly if it reads these options while it starts.
        self._disguise = pytest.MonkeyPatch()
        self._spread = self.enabled and (self._worker or workers.distributed(option))
        if self._spread:
            self._disguise.setattr(option, "benchmark_disable", True)
            self._disguise.setattr(option, "benchmark_enable", False)
            self._disguise.setattr(option, "benchmark_only", False)

    @property
    def _session(self) -> Any:
        return self._config._benchmarksession  # type: ignore[attr-defined]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._disguise.undo()
        if self._spread and self._config.option.benchmark_only:
            self._session.only, self._session.skip = True, False
        if self._worker:  # the controller writes the files
            self._session.json = self._session.save = self._session.autosave = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Any:
        report = yield
        fixtures = getattr(item, "fixturenames", ())
        plain = "benchmark" in fixtures and "pipeline_benchmark" not in fixtures
        if self._spread and plain and report.when == "call":
            report.pipeline_untimed = True
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._worker:
            return
        self._untimed += hasattr(report, "pipeline_untimed")
        for record in results.records_of(report):
            for described in record.get("benchmarks", ()):
                self._add(described)

    def _add(self, described: events.Record) -> None:
        from pytest_benchmark.stats import Metadata

        owner = SimpleNamespace(**described["owner"], cprofile_stats=None, has_error=False)
        added = Metadata(owner, 1, {})
        for seconds in described["rounds"]:
            added.update(seconds)
        self._session.benchmarks.append(added)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._untimed:
            terminalreporter.line(
                "pytest-benchmark does not time its own `benchmark` fixture under xdist. "
                f"Tests that ran untimed: {self._untimed}. Pass -n 0 to time them.",
                yellow=True,
            )
