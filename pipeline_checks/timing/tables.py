"""How a measurement shows itself: in a terminal, in a notebook, and as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline_checks.core.display import Table, as_html, in_notebook, one_line


@dataclass(frozen=True)
class Summary:
    title: str
    table: Table
    notes: Sequence[str] = ()

    def text(self) -> str:
        return "\n".join([one_line(self.title), self.table.text(), *map(one_line, self.notes)])

    def html(self) -> str:
        notes = "".join(f"<p>{as_html(note)}</p>" for note in self.notes)
        return in_notebook(f"<p>{as_html(self.title)}</p>{self.table.html()}{notes}")


class Measurement:
    """A result that is one summary to people and one record to the plugin."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def _facts(self) -> dict[str, Any]:
        """The figures behind the summary, with their `kind`."""
        raise NotImplementedError

    def _record_(self) -> dict[str, Any]:
        summary = self._summary()
        return {
            **self._facts(),
            "title": summary.title,
            "header": list(summary.table.header),
            "rows": [list(row) for row in summary.table.rows],
            "notes": list(summary.notes),
        }

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()
