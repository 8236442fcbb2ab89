"""Publishes what each verdict was based on, if a report is going to draw it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline_checks.core import events

if TYPE_CHECKING:
    from pipeline_checks.checks.observed import Observed

wanted = False
"""The plugin sets this while it collects for a page with plots."""


def publish(pipelines: Sequence[tuple[str, Observed]]) -> None:
    """Publish a small record of each named pipeline. Nothing keeps the recordings."""
    if not wanted or not pipelines:
        return
    from pipeline_checks.report.sketch import sketch

    call, where = _caller()
    for name, observed in pipelines:
        try:
            drawn = sketch(observed)
        except Exception as error:  # asking for a report must not change a verdict
            events.note(f"the plots for {call} were left out: {type(error).__name__}: {error}")
            continue
        if drawn:
            events.publish({"kind": "sketch", "name": name, "call": call, "where": where, **drawn})


def _caller() -> tuple[str, str]:
    """The public function that is running, and the file and line that called it."""
    call, frame = "", sys._getframe()
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).startswith(
        "pipeline_checks."
    ):
        if module != "pipeline_checks.core.findings":  # not the wrapper of entry points
            call = frame.f_code.co_name
        frame = frame.f_back
    return call, f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
