"""How many batches Keras' `fit` takes in each epoch, and when it starts a new iterator."""

from __future__ import annotations

import functools
import math
import re
import sys
from importlib import metadata

_FIRST_KERAS_TO_START_AGAIN = (3, 7)


@functools.cache
def starts_again() -> bool:
    """Whether `fit` starts over once it has had all the batches. Earlier versions run out."""
    try:
        version = getattr(sys.modules.get("keras"), "__version__", "") or metadata.version("keras")
    except metadata.PackageNotFoundError:
        return True
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= _FIRST_KERAS_TO_START_AGAIN


class FitSchedule:
    """`length` is the number of batches that the data claims when training starts."""

    def __init__(self, length: int | None, steps: int | None, steps_per_execution: int) -> None:
        self._counts = starts_again() or not steps
        self.length = length if self._counts else None
        self._steps = steps and math.ceil(steps / steps_per_execution) * steps_per_execution
        self.seen = 0
        """The batches that the present iterator has been asked for."""

    def limit(self, claimed_now: int | None) -> int | None:
        """The most batches of the next epoch. None lets the data end by itself."""
        if not self.length or (not self._steps and claimed_now == self.length):
            return self._steps
        return min(self._steps or self.length, self.length - self.seen)

    def iterator_is_done(self, steps: int, exhausted: bool) -> bool:
        """Count an epoch. Keras learns an unknown length as one more than it is."""
        self.seen += steps + exhausted
        if exhausted and self._counts:
            self.length = self.length or self.seen
        return exhausted or bool(self.length and self.seen >= self.length)
