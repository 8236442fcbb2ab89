"""What a test runner can ask of every measurement in its process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

strict = False
"""An inconclusive result is a failure where it would be a warning."""

alone: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
"""Entered around each measurement, perhaps nested. It holds other test processes still."""

disable_gc = False
"""Python's collector is off during a timed pass, as `--benchmark-disable-gc` asks."""
