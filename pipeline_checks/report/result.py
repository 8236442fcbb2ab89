"""The outcome of an audit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline_checks.display import count, in_notebook
from pipeline_checks.findings import Finding, Unchecked
from pipeline_checks.report.cards import finding_html, unchecked_html


@dataclass(frozen=True, repr=False)
class Report:
    """What was found, root causes first, and what could not be decided."""

    __module__ = "pipeline_checks"

    findings: list[Finding]
    unchecked: list[Unchecked] = field(default_factory=list)

    def __repr__(self) -> str:
        parts = [f"{count(len(self.findings), 'finding')}.", *map(str, self.findings)]
        if self.unchecked:
            parts.append("\n".join(["Not checked:", *(f"  {each}" for each in self.unchecked)]))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return in_notebook(
            f"<p><b>{count(len(self.findings), 'finding')}</b></p>"
            f"{''.join(map(finding_html, self.findings))}{unchecked_html(self.unchecked)}"
        )

    def _record_(self) -> dict[str, Any]:
        return {
            "kind": "report",
            "findings": [finding._record_() for finding in self.findings],
            "unchecked": [str(each) for each in self.unchecked],
        }
