"""Puts back the random generators and counters that reading a pipeline has advanced."""

from __future__ import annotations

import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline_checks.core.scope import Scope

_DEPTH = 4  # enough for loader.dataset.transform.transforms[0].rng
_ITEMS_OF_A_LIST = 16  # transforms come in short lists, and samples in long ones


def generators_in(owner: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The random generators that an object or its parts keep, with their attribute paths."""
    if isinstance(owner, list | tuple):
        parts = {f"[{i}]": part for i, part in enumerate(owner[:_ITEMS_OF_A_LIST])}
    elif isinstance(owner, types.ModuleType | type):
        parts = {}
    else:
        parts = {f".{name}": part for name, part in getattr(owner, "__dict__", {}).items()}
    for name, part in parts.items():
        if _is_generator(part):
            yield name, part
        elif depth:
            yield from ((name + rest, found) for rest, found in generators_in(part, depth - 1))


def _is_generator(value: Any) -> bool:
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    usual = isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, of_torch))
    return usual and not isinstance(value, random.SystemRandom)


def is_new(scope: Scope, owner: Any) -> bool:
    """Whether the state of `owner` has yet to be saved. From now on it counts as saved."""
    new = id(owner) not in scope.saved
    scope.saved[id(owner)] = owner
    return new


def restore_generator(scope: Scope, generator: Any) -> None:
    if not is_new(scope, generator):
        return
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        scope.cleanup.callback(setattr, bits, "state", bits.state)
    elif hasattr(generator, "getstate"):
        scope.cleanup.callback(generator.setstate, generator.getstate())
    else:
        scope.cleanup.callback(generator.set_state, generator.get_state())


def restore_global_generators(scope: Scope) -> None:
    if scope.restores_global_generators:
        torch = sys.modules.get("torch")
        for generator in (random, np.random, *([torch.default_generator] if torch else [])):
            restore_generator(scope, generator)


def restore_counters(scope: Scope, owner: Any) -> None:
    """Put back the attributes that are whole numbers or None, such as a sampler's epoch."""
    attributes = getattr(owner, "__dict__", {})
    saved = {name: value for name, value in attributes.items() if isinstance(value, int | None)}
    scope.cleanup.callback(attributes.update, saved)
