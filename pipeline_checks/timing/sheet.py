"""How a measurement shows itself: in a terminal, in a notebook, and as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline_checks.display import Table, as_html, one_line


@dataclass(frozen=True)
class Sheet:
    title: str
    table: Table
    notes: Sequence[str] = ()

    def text(self) -> str:
        return "\n".join([one_line(self.title), self.table.text(), *map(one_line, self.notes)])

    def html(self) -> str:
        notes = "".join(f"<p>{as_html(note)}</p>" for note in self.notes)
        body = f"<p>{as_html(self.title)}</p>{self.table.html()}{notes}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # `$` is not maths


class Shown:
    """A result that is one sheet to people and one record to the plugin."""

    def _sheet(self) -> Sheet:
        raise NotImplementedError

    def _facts(self) -> dict[str, Any]:
        """The figures behind the sheet, with their `kind`."""
        raise NotImplementedError

    def _record_(self) -> dict[str, Any]:
        sheet = self._sheet()
        return {
            **self._facts(),
            "title": sheet.title,
            "header": list(sheet.table.header),
            "rows": [list(row) for row in sheet.table.rows],
            "notes": list(sheet.notes),
        }

    def __repr__(self) -> str:
        return self._sheet().text()

    def _repr_html_(self) -> str:
        return self._sheet().html()


def duration(seconds: float) -> str:
    """`1.50 s`, `12.3 ms`, `450 us`."""
    if not seconds:
        return "0"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 100 else 2}f}"


def size(amount: float) -> str:
    """`512.0 KiB`, `1.5 GiB`."""
    power = 3 if abs(amount) >= 2**30 else 2 if abs(amount) >= 2**20 else 1
    return f"{amount / 1024**power:,.1f} {' KMG'[power]}iB"
