"""Runs the user's own checks on every batch."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pipeline_checks.core import locations
from pipeline_checks.core.display import count
from pipeline_checks.core.findings import Finding
from pipeline_checks.loaders.fingerprint import as_array
from pipeline_checks.recording.epochs import Place

_LONGEST_REASON = 600
UserCheck = Callable[[Any], object]


def code_of(check: UserCheck) -> str:
    inner = getattr(check, "func", check)  # functools.partial
    return getattr(inner, "__name__", type(inner).__name__)


def _reason(error: AssertionError) -> str:
    """The assertion's message, or else its line of code."""
    text = str(error).strip() or traceback.extract_tb(error.__traceback__)[-1].line
    return (text or "an assertion failed")[:_LONGEST_REASON]


def _is_false(returned: object) -> bool:
    value = as_array(returned)
    is_boolean = isinstance(value, bool | np.bool_ | np.ndarray) and np.asarray(value).dtype == bool
    return is_boolean and not np.all(value)


class CustomChecks:
    """A check fails by an `AssertionError`, or by returning False. Other errors are passed on."""

    def __init__(self, checks: Sequence[UserCheck]) -> None:
        self._checks, self._batches = checks, 0
        self._failures: Counter[int] = Counter()
        self._first: dict[int, tuple[Place, str, AssertionError | None]] = {}

    def visit(self, batch: Any, at: Place) -> None:
        self._batches += 1
        for number, check in enumerate(self._checks):
            try:
                failure = (at, "it returned False", None) if _is_false(check(batch)) else None
            except AssertionError as error:
                failure = (at, _reason(error), error)  # type: ignore[assignment]
            if failure:
                self._failures[number] += 1
                self._first.setdefault(number, failure)

    def findings(self) -> Iterator[Finding]:
        for number, (at, reason, error) in self._first.items():
            message = (
                f"{self._failures[number]:,} of the {count(self._batches, 'batch')} read fail this "
                f"check, first at {at}: {reason}"
            )
            check = self._checks[number]
            line = locations.defined_at(check)
            yield Finding(
                code_of(check),
                message,
                epoch=at.epoch,
                step=at.step,
                error=error,
                location=line,
                symptom=f"check {number}",
            )
