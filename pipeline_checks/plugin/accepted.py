"""Applies `[tool.pipeline-checks]` to each test, and points out entries that match nothing."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pipeline_checks.core import settings
from pipeline_checks.plugin.results import Results


def load(config: pytest.Config) -> tuple[settings.Settings, Path]:
    """The settings, and the folder that their patterns start from."""
    path = settings.find(config.rootpath)
    # Every pytest run comes here, so a file that says nothing about us is not parsed again.
    if path is None or b"pipeline" not in path.read_bytes().lower().replace(b"\0", b""):
        return settings.Settings(), config.rootpath
    try:
        return settings.load(path), path.parent
    except settings.SettingsError as error:
        raise pytest.UsageError(str(error)) from None


class Accepted:
    """Registered as `pipeline-accepted`, if there are any settings."""

    def __init__(
        self, config: pytest.Config, results: Results, found: settings.Settings, folder: Path
    ) -> None:
        self._config, self._results, self._settings = config, results, found
        self._prefix = "".join(f"{part}/" for part in config.rootpath.relative_to(folder).parts)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with settings.applied(self._settings.of(self._prefix + item.nodeid)):
            return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        from pipeline_checks.core.display import one_line

        found = {
            self._prefix + test: [code for audit in audits for code in audit["ignored"]]
            for test, records in self._results.by_test.items()
            if (audits := [record for record in records if "ignored" in record])
        }
        option = self._config.option
        chosen = (
            option.keyword or option.markexpr or option.deselect or getattr(option, "lf", False)
        )
        whole = self._config.args_source != pytest.Config.ArgsSource.ARGS and not chosen
        for line in self._settings.unused(found, bool(found) and whole and not exitstatus):
            terminalreporter.line(one_line(line), yellow=True)
