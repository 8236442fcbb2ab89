"""Checks of users' arguments, with errors that say what to pass."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import Any


def whole(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; pass a whole number of at least {least}.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; pass a whole number of at least {least}.")
    return int(value)


def whole_or_none(name: str, value: Any, *, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least=least)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a number above 0.")
    if not float(value) > 0:
        raise ValueError(f"{name} is {value}; pass a number above 0.")
    return float(value)


def not_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(f"{name} is {value!r}; pass a number of at least 0.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise ValueError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}.")


def function(name: str, value: Any, which: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a function that {which}.")


def nan_leaves(allow_nan: bool | Collection[object]) -> bool | list[object]:
    if not isinstance(allow_nan, bool | Collection):
        raise TypeError(f"allow_nan is {allow_nan!r}; pass True or a list of leaves' names.")
    if isinstance(allow_nan, bool):
        return allow_nan
    return [allow_nan] if isinstance(allow_nan, str) else list(allow_nan)


def shards(given: Any) -> list[Any]:
    if not isinstance(given, list | tuple):
        raise TypeError(
            f"shards is a {type(given).__name__}; pass a list with one pipeline per rank."
        )
    if len(given) < 2:
        raise ValueError(f"shards has {len(given)}; pass the pipelines of two or more ranks.")
    return list(given)


def functions(name: str, given: Any, which: str) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    for each in listed:
        function(f"an item of {name}", each, which)
    return listed


def labels(given: Any) -> list[object] | None:
    """None leaves it to be inferred."""
    if given is None or given is False:
        return None if given is None else []
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str | int) and not isinstance(name, bool) for name in names):
        raise TypeError(
            f"labels is {given!r:.60}; pass the key or position of the targets in a batch, a list "
            "of them, or False."
        )
    return names
