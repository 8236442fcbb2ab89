"""`--pipeline-watch`: audits whatever each test trains on, and fails it on a finding."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import pytest

from pipeline_checks.api.watching import watch
from pipeline_checks.core import events, settings
from pipeline_checks.core.findings import PipelineAssertionError


class Watch:
    """Registered as `pipeline-watch`. A fixture that trains counts for the test that sets it up."""

    def __init__(self) -> None:
        self._block = contextlib.ExitStack()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._watching = self._block.enter_context(watch())
        try:
            return (yield)
        except BaseException:
            self._block.close()
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        finally:
            self._block.close()
            report = self._watching.report
            if self._watching.trained:
                events.publish(report)
        if failures := [*report.findings, *(report.warnings if settings.in_force().strict else ())]:
            raise PipelineAssertionError(failures)

    def pytest_runtest_teardown(self) -> None:
        self._block.close()  # with --setup-only, no test is called
