"""A repository's settings: the table `[tool.pipeline-checks]` of its pyproject.toml."""

from __future__ import annotations

import contextlib
import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

TABLE = "pipeline-checks"
_PER_TEST = "per-test-ignores"
_KEYS = ("ignore", _PER_TEST, "strict")
EVERYWHERE = "*"


class SettingsError(ValueError):
    """The table is wrong. The message names the file and the key."""


class InForce(NamedTuple):
    """The settings for one test or script."""

    ignore: frozenset[str] = frozenset()
    strict: bool = False


class Settings(NamedTuple):
    accepted: tuple[tuple[str, str], ...] = ()
    """Each entry is a pattern for tests or scripts, and a code that is accepted there."""
    strict: bool = False

    def of(self, test: str) -> InForce:
        codes = (code for pattern, code in self.accepted if matches(test, pattern))
        return InForce(frozenset(codes), self.strict)

    def unused(self, found: Mapping[str, Collection[str]], everything_ran: bool) -> Iterator[str]:
        """A line for each entry that matched nothing. `found` has each audited test's codes."""
        for pattern, code in self.accepted:
            codes = [each for test, each in found.items() if matches(test, pattern)]
            if (codes or everything_ran) and not any(code in each for each in codes):
                entry = "ignore" if pattern == EVERYWHERE else f"{_PER_TEST} {pattern!r}"
                yield f"[tool.{TABLE}] {entry} accepts {code}, which this run did not find."


def matches(test: str, pattern: str) -> bool:
    """A pattern is a glob. It also stands for the folder, file, class or test that it names."""
    pattern = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
    ends = ("", "::*", "/*", "[[]*")
    literal = pattern.replace("[", "[[]")  # a test's parameters are in brackets
    return any(fnmatch.fnmatchcase(test, literal + end) for end in ends)


def find(start: Path) -> Path | None:
    """The nearest pyproject.toml in `start` or above it."""
    paths = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next(filter(Path.is_file, paths), None)


def load(path: Path | None) -> Settings:
    if path is None:
        return Settings()
    import tomllib

    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path} cannot be read as TOML in UTF-8: {error}") from None
    try:
        return _checked(tables)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _misnamed(tables: Mapping[str, Any]) -> Iterator[str]:
    """Tables that were meant for us, and whose settings would silently do nothing."""
    inner = (
        f"{outer}.{name}"
        for outer in tables
        if isinstance(tables[outer], dict)
        for name in tables[outer]
    )
    for name in (*tables, *inner):
        letters = "".join(filter(str.isalpha, name.lower()))
        if re.fullmatch("(tools?)?pipelinechecks?", letters) and name != f"tool.{TABLE}":
            yield name


def _checked(tables: Mapping[str, Any]) -> Settings:
    for name in _misnamed(tables):
        raise SettingsError(f"[{name}] is not read; name it [tool.{TABLE}].")
    tools = tables.get("tool", {})
    table = tools.get(TABLE, {})
    if not isinstance(table, dict):
        raise SettingsError(f"tool.{TABLE} must be one table, under [tool.{TABLE}].")
    for key in table:
        _require_one_of(key, _KEYS, "key")
    if not isinstance(strict := table.get("strict", False), bool):
        raise SettingsError(f"strict is {strict!r}; write true or false, without quotes.")
    if not isinstance(per_test := table.get(_PER_TEST, {}), dict):
        raise SettingsError(f'{_PER_TEST} must be a table, such as {{"tests/a.py" = ["skew"]}}.')
    accepted = [(EVERYWHERE, code) for code in _codes("ignore", table.get("ignore", []))]
    for pattern, codes in per_test.items():
        accepted += [(pattern, code) for code in _codes(f"{_PER_TEST} {pattern!r}", codes)]
    return Settings(tuple(dict.fromkeys(accepted)), strict)


def _codes(entry: str, codes: Any) -> list[str]:
    if not isinstance(codes, list):
        raise SettingsError(
            f'{entry} is {codes!r}; write a list of codes, such as ["skew"], and put the name of '
            "a test or file in quotes."
        )
    for code in codes:
        from pipeline_checks.core.faults import AUDIT_CODES

        _require_one_of(code, AUDIT_CODES, "code")
    return codes


def _require_one_of(word: Any, known: Collection[str], kind: str) -> None:
    if word in known:
        return
    import difflib

    close = difflib.get_close_matches(str(word).lower(), known, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"The {kind}s are {', '.join(known)}."
    raise SettingsError(f"[tool.{TABLE}] has no {kind} {word!r}. {hint}")


_in_force = [InForce()]


def in_force() -> InForce:
    """What pytest or the command has set for the test or script that is running."""
    return _in_force[-1]


@contextlib.contextmanager
def applied(settings: InForce) -> Iterator[None]:
    _in_force.append(settings)
    try:
        yield
    finally:
        _in_force.pop()
