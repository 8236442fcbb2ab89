"""A run as Markdown, for a pull request or the page of a CI job."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from pipeline_checks.core.display import Table, as_markdown, count, plain
from pipeline_checks.report.run import HANDLED, Entry, Run, heading

_MOST_CHARACTERS = 60_000
"""GitHub refuses a comment of more than 65,536."""


def markdown(run: Run) -> str:
    counts = ", ".join(f"{number:,} {outcome}" for outcome, number in run.counts.items())
    parts = [f"## Pipeline checks: {counts or 'no tests ran'}"]
    if run.stopped:
        parts.append(f"**{as_markdown(run.stopped)}**")
    room, left_out = _MOST_CHARACTERS, 0
    for test in run.shown:
        if test.failed or test.has_text:
            section = "\n\n".join(_section(test))
            if len(section) < room:
                parts.append(section)
                room -= len(section) + 2
            else:
                left_out += 1
    if left_out:
        parts.append(f"No room for {count(left_out, 'more test')}; an HTML report has them all.")
    return "\n\n".join([*parts, f"_{as_markdown(run.about)}_"]) + "\n"


def _section(test: Entry) -> Iterator[str]:
    yield f"### {test.outcome.capitalize()}: {as_markdown(test.name)}"
    yield from map(_verbatim, test.raised)
    if test.error:
        yield _verbatim(test.error)
    yield from map(_verbatim, test.warnings)
    if handled := test.handled:
        yield f"{HANDLED}:"
        yield _bullets(str(finding).partition("\n")[0] for finding in handled)
    if test.unchecked:
        yield "Not checked:"
        yield _bullets(test.unchecked)
    for summary in test.summaries:
        yield as_markdown(heading(summary))
        yield Table(summary["header"], summary["rows"]).markdown()
        if summary["notes"]:
            yield _bullets(summary["notes"])
    if test.notes:
        yield _bullets(test.notes)


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {as_markdown(item)}" for item in items)


def _verbatim(content: object) -> str:
    """A code block, whose fence is longer than any in the text."""
    text = plain(content)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
