"""What the user's code calls a loader, which tells validation from other reading."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from pipeline_checks.core.locations import users_frames

_HELD_OUT = {"val", "valid", "validation", "test", "testing", "eval", "dev", "holdout"}
_MOST_ITEMS = 64


def variables(frame: types.FrameType | None = None) -> Iterator[tuple[str, Any]]:
    """Those of the running functions, with the items of small dicts and the attributes of self."""
    for each in users_frames(frame):
        for name, value in [*each.f_locals.items(), *each.f_globals.items()]:
            yield name, value
            if name == "self":
                yield from ((f"self.{k}", v) for k, v in getattr(value, "__dict__", {}).items())
            elif type(value) is dict and len(value) <= _MOST_ITEMS:
                yield from ((f"{name}[{key!r}]", item) for key, item in list(value.items()))


def name_of(pipeline: Any) -> str:
    """A name that says what it is for is preferred, such as `val_loader` to `loader`."""
    wrapper = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter", ())
    names = [
        name
        for name, value in variables()
        if value is pipeline
        or (issubclass(type(value), wrapper) and value.base_dataloader is pipeline)
    ]
    return max(names, key=lambda name: (says_training(name), says_held_out(name)), default="")


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return set(re.findall("[a-z]+", re.sub("(loader|dataset|set|data)", r" \1", spaced)))


def says_training(name: str) -> bool:
    return "train" in name.lower()


def says_held_out(name: str) -> bool:
    return not says_training(name) and bool(_words(name) & _HELD_OUT)
