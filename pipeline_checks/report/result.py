"""The outcome of an audit."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipeline_checks.display import as_html, count
from pipeline_checks.findings import Finding, Unchecked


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
        findings = "".join(f"<pre>{as_html(finding)}</pre>" for finding in self.findings)
        unchecked = "".join(f"<li>{as_html(each)}</li>" for each in self.unchecked)
        rest = f"<p>Not checked:</p><ul>{unchecked}</ul>" if unchecked else ""
        return f"<div><p><b>{count(len(self.findings), 'finding')}</b></p>{findings}{rest}</div>"
