"""Results as they come about, for whoever listens: the pytest plugin's summary and report."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]
"""A result in built-in types, with its `kind`."""

listeners: list[Callable[[Any], None]] = []


def publish(result: object) -> None:
    """Hand every listener a `Record`, or a result whose `_record_()` makes one."""
    for listener in listeners:
        listener(result)


def note(text: str) -> None:
    """Publish one line for the summary."""
    publish({"kind": "note", "notes": [text]})
