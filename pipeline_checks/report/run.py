"""A test run as a report sees it: each test's outcome and the records that it published."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from pipeline_checks.core.events import Record
from pipeline_checks.core.findings import Finding

OUTCOMES = ("failed", "error", "xpassed", "xfailed", "passed", "skipped")
"""In the order of the report. A test has the first that any of its phases had."""
HANDLED = "Caught by the test, or returned to it by an audit"


@dataclass
class Entry:
    """One test."""

    name: str
    outcome: str
    raised: list[Finding] = field(default_factory=list)
    """The findings that ended it."""
    error: str = ""
    """Why it failed, if that was not a finding."""
    records: list[Record] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "error")

    def of_kind(self, kind: str) -> list[Record]:
        return [record for record in self.records if record["kind"] == kind]

    @property
    def handled(self) -> list[Finding]:
        """The findings that did not end it."""
        return self._not_raised("findings")

    @property
    def warnings(self) -> list[Finding]:
        return self._not_raised("warnings")

    def _not_raised(self, kind: str) -> list[Finding]:
        found = (each for record in self.of_kind("report") for each in record.get(kind, ()))
        unique = dict.fromkeys(map(Finding._from_record, found))
        return [finding for finding in unique if finding not in self.raised]

    @property
    def unchecked(self) -> list[str]:
        items = (item for record in self.records for item in record.get("unchecked", ()))
        return list(dict.fromkeys(items))

    @property
    def summaries(self) -> list[Record]:
        """The measurements, each with a title, a table and notes."""
        return [record for record in self.records if "header" in record]

    @property
    def notes(self) -> list[str]:
        records = (*self.of_kind("note"), *self.of_kind("report"))
        return [note for record in records for note in record.get("notes", ())]

    @property
    def has_text(self) -> bool:
        findings = self.raised or self.handled or self.warnings
        return bool(findings or self.unchecked or self.summaries or self.notes)


@dataclass(frozen=True)
class Run:
    tests: list[Entry]
    """Every test, whether or not it is about a pipeline."""
    about: str
    """When and with what it ran."""
    stopped: str = ""
    """Why it ended before its last test, if it did."""

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(test.outcome for test in self.tests)
        return {outcome: found[outcome] for outcome in OUTCOMES if found[outcome]}

    @property
    def shown(self) -> list[Entry]:
        """The tests with something to show, failures first."""
        chosen = [
            test
            for test in self.tests
            if test.failed or test.has_text or test.of_kind("sketch") or test.of_kind("data")
        ]
        return sorted(chosen, key=lambda test: OUTCOMES.index(test.outcome))


def heading(summary: Record) -> str:
    """`Comparison: 12 rounds on cpu, tolerance 5%`."""
    return f"{summary['kind'].capitalize()}: {summary['title']}"
