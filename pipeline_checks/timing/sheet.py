"""How a measurement shows itself: in a terminal, in a notebook, and as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline_checks.display import Table, as_html, in_notebook, one_line


@dataclass(frozen=True)
class Sheet:
    title: str
    table: Table
    notes: Sequence[str] = ()

    def text(self) -> str:
        return "\n".join([one_line(self.title), self.table.text(), *map(one_line, self.notes)])

    def html(self) -> str:
        notes = "".join(f"<p>{as_html(note)}</p>" for note in self.notes)
        return in_notebook(f"<p>{as_html(self.title)}</p>{self.table.html()}{notes}")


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
