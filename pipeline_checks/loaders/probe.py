"""Runs a few samples through a pipeline's stages one at a time, to find the one at fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

SAMPLES = 16


@dataclass(frozen=True)
class Stage:
    labels: tuple[str, ...]
    """Of all the stages, which may be more than the pipeline's structure shows."""
    at: int
    where: str = ""
    """The file and line of its function."""

    def __str__(self) -> str:
        return f"{self.labels[self.at]} ({self.where})" if self.where else self.labels[self.at]


Leaves = list[list[np.ndarray]]
"""For each numeric leaf, the arrays of some samples."""
Batcher = Callable[[list[int]], Any]
"""From the numbers of some samples to what a stage makes of a batch of them."""


class Probe:
    """The defaults suit a pipeline whose stages cannot be run apart."""

    def outputs(self) -> Iterator[tuple[Stage, Leaves]]:
        """What each stage that can change a sample gives, in order."""
        return iter(())

    def batch_stages(self) -> Iterator[tuple[Stage, int, Batcher]]:
        """Each of the user's functions that sees a whole batch, and the size of that batch."""
        return iter(())

    def tokenizer(self) -> Any:
        """An object with Hugging Face's `decode`, if the pipeline holds one."""
        return None


def tokenizer_in(*owners: Any) -> Any:
    """The first tokenizer among the attributes of these objects, or in a function's closure."""
    for owner in owners:
        cells = (cell.cell_contents for cell in getattr(owner, "__closure__", None) or ())
        given = getattr(owner, "keywords", {}).values()  # functools.partial
        for value in (*getattr(owner, "__dict__", {}).values(), *cells, *given):
            if hasattr(type(value), "decode") and hasattr(type(value), "convert_ids_to_tokens"):
                return value
    return None
