"""Results as they come about, for whoever listens: the pytest plugin's summary and report."""

from __future__ import annotations

from collections.abc import Callable

listeners: list[Callable[[object], None]] = []


def publish(result: object) -> None:
    """Hand a `Report`, `Timing`, `Comparison` or `Profile` to every listener."""
    for listener in listeners:
        listener(result)
