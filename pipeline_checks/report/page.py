"""A run as one HTML page that has no script and loads nothing."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from importlib import resources

from pipeline_checks.core.display import Table, as_html, count, duration, listing, one_line
from pipeline_checks.core.events import Record
from pipeline_checks.core.findings import Finding
from pipeline_checks.report.cards import finding_html, samples_html, unchecked_html
from pipeline_checks.report.run import HANDLED, Entry, Run, heading

_MOST_PLOTS = 100
_MOST_OPEN = 20
_MOST_DATA = 3  # audits of one test
_LEAVES = ("leaf", "sample's shape", "dtype", "range in a random part", "missing values")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_INSTALL = "Plots need Matplotlib: pip install matplotlib (the `plot` extra). The rest is complete."
_READING = (
    "In the plots of order, an even cloud is a good shuffle and a diagonal band is a weak one. "
    "A blue line is the source's order, and a purple line is the first epoch's order again: "
    "right for evaluation, wrong for training."
)
_NO_ORDER = "A plot of the order needs a source or two epochs, and samples that can be told apart."


def page(run: Run) -> tuple[str, list[str]]:
    """The page, and what to tell the user about plots that it lacks."""
    plots, tests = _Plots(), run.shown
    sections = [
        f'<details id="test-{number}"{" open" * (test.failed or len(tests) <= _MOST_OPEN)}>'
        f"<summary>{_badge(test.outcome)} <h2>{_name(test)}</h2></summary>"
        f"{''.join(_section(test, plots))}</details>"
        for number, test in enumerate(tests, 1)
    ]
    notices = "".join(
        f'<p class="notice">{as_html(text)}</p>' for text in (run.stopped, *plots.problems) if text
    )
    counts = " ".join(_badge(outcome, f"{number:,} ") for outcome, number in run.counts.items())
    sketched = plots.drawn and any(test.of_kind("sketch") for test in tests)
    css = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>Pipeline checks</title><link rel="icon" href="data:,"><style>{css}</style>',
        f"</head><body><main><header><h1>Pipeline checks</h1><p>{counts}</p>",
        f'<p class="muted">{as_html(run.about)}</p></header>{notices}',
        _contents(tests) if tests else "<p>No test has a finding, a plot or a measurement.</p>",
        f'<p class="muted">{_READING}</p>' if sketched else "",
        *sections,
        "</main></body></html>\n",
    ]
    return "\n".join(lines), list(plots.problems)


class _Plots:
    """Draws while it can. No trouble with a plot may cost the user the rest of the page."""

    def __init__(self) -> None:
        self.drawn = 0
        self.problems: dict[str, None] = {}

    def figure(self, record: Record) -> str:
        words = as_html(caption(record))
        below = f"<figcaption>{words}</figcaption>" if words else ""
        return f"<figure>{self._image(record)}{below}</figure>"

    def _image(self, record: Record) -> str:
        if self.drawn == _MOST_PLOTS:
            problem = (
                f"Only the first {_MOST_PLOTS} plots are drawn; run fewer tests for the others."
            )
        else:
            try:
                from pipeline_checks.report.plots import svg

                data = base64.b64encode(svg(record)).decode()
            except ImportError:
                problem = _INSTALL
            except Exception as error:
                problem = f"Matplotlib could not draw a plot: {type(error).__name__}: {error}"
            else:
                self.drawn += 1
                what = "order and labels" if record["kind"] == "sketch" else record["kind"]
                image = f'<img alt="Plot of the {what}" src="data:image/svg+xml;base64,{data}">'
                return f'<div class="scroll">{image}</div>'
        self.problems[problem] = None
        return ""


def _badge(outcome: str, prefix: str = "") -> str:
    return f'<span class="badge {outcome}">{prefix}{outcome}</span>'


def _name(test: Entry) -> str:
    return as_html(one_line(test.name))


def _contents(tests: list[Entry]) -> str:
    rows = "".join(
        f'<tr><td>{_badge(test.outcome)}</td><td><a href="#test-{number}">{_name(test)}</a></td>'
        f"{_gist(test)}</tr>"
        for number, test in enumerate(tests, 1)
    )
    return f"<nav><table>{rows}</table></nav>"


def _gist(test: Entry) -> str:
    raised = listing(dict.fromkeys(finding.code for finding in test.raised))
    handled = listing(dict.fromkeys(finding.code for finding in test.handled))
    rest = [
        "another error" if test.error else "",
        f"handled {handled}" if handled else "",
        count(len(test.warnings), "warning") if test.warnings else "",
        f"{len(test.unchecked)} not checked" if test.unchecked else "",
        *dict.fromkeys(summary["kind"] for summary in test.summaries),
    ]
    others = ", ".join(filter(None, rest))
    return f'<td><b>{as_html(raised)}</b></td><td class="muted">{as_html(others)}</td>'


def _section(test: Entry, plots: _Plots) -> Iterator[str]:
    offenders = {record["message"]: record["samples"] for record in test.of_kind("offenders")}

    def card(finding: Finding, failing: bool) -> str:
        return finding_html(finding, offenders.get(finding.message, ()), failing)

    yield from (card(finding, test.failed) for finding in test.raised)
    if test.error:
        yield f'<pre class="why">{as_html(test.error)}</pre>'
    yield from (card(warning, False) for warning in test.warnings)
    if handled := test.handled:
        yield f"<h3>{HANDLED}</h3>"
        yield from (card(finding, False) for finding in handled)
    yield unchecked_html(test.unchecked)
    for data in test.of_kind("data")[:_MOST_DATA]:
        yield from _data(data)
    for sketch, times in _distinct(test.of_kind("sketch")):
        name = "" if sketch["name"] == "pipeline" else f": {sketch['name']}"
        where = sketch["where"] + (f", and {count(times - 1, 'other')} alike" if times > 1 else "")
        yield f"<h3>{as_html(sketch['call'] + name)} <small>{as_html(where)}</small></h3>"
        yield plots.figure(sketch)
    for summary in test.summaries:
        yield f"<h3>{as_html(heading(summary))}</h3>"
        yield f'<div class="scroll">{Table(summary["header"], summary["rows"]).html()}</div>'
        yield from (f"<p>{as_html(note)}</p>" for note in summary["notes"])
        yield plots.figure(summary)
    yield from (f"<p>{as_html(note)}</p>" for note in test.notes)


def _data(data: Record) -> Iterator[str]:
    for split in data["splits"]:
        name = "" if split["name"] == "pipeline" else f": {split['name']}"
        yield f"<h3>{as_html('Data' + name)} <small>{as_html(data['where'])}</small></h3>"
        yield samples_html(split["samples"])
        yield f'<div class="scroll">{Table(_LEAVES, split["leaves"]).html()}</div>'
    if rows := data["classes"]:
        yield f'<h3>Classes</h3><div class="scroll">{Table(rows[0], rows[1:]).html()}</div>'


def _distinct(sketches: list[Record]) -> list[tuple[Record, int]]:
    """Assertions that share a recording give the same picture. The last of them stands for all."""
    alike: dict[str, list[Record]] = {}
    for sketch in sketches:
        alike.setdefault(repr([sketch[key] for key in ("name", "order", "labels")]), []).append(
            sketch
        )
    return [(group[-1], len(group)) for group in alike.values()]


def caption(record: Record) -> str:
    """Empty where the record's table has all the figures."""
    match record["kind"]:
        case "sketch":
            return " ".join(filter(None, [_order(record["order"]), _labels(record["labels"])]))
        case "comparison":
            each = (f"{name}, {_rounds(timing)}" for name, timing in record["variants"].items())
            return f"A pass takes: {'; '.join(each)}."
        case "timing":
            return f"A pass takes {_rounds(record)}."
    return ""


def _order(panels: list[Record]) -> str:
    figures: dict[str, list[str]] = {}
    for panel in panels:
        if panel["correlation"] is not None:
            figure = f"{panel['correlation']:z.2f} ({panel['name']})"
            figures.setdefault(panel["against"], []).append(figure)
    parts = [
        f"with {'the source' if against == 'source' else against}: {', '.join(each)}"
        for against, each in figures.items()
    ]
    return f"Correlation of order {'; '.join(parts)}." if parts else _NO_ORDER


def _labels(labels: Record | None) -> str:
    if labels is None:
        return ""
    counts = labels["counts"]
    total = sum(map(sum, counts))
    local, overall = sum(map(max, zip(*counts))) / total, max(map(sum, counts)) / total
    width = labels["edges"][1]
    stretch = "a step" if width == 1 else count(width, "step")
    return (
        f"The commonest label fills {local:.0%} of {stretch} on average, "
        f"and {overall:.0%} of {labels['window']}."
    )


def _rounds(timing: Record) -> str:
    ends = dict.fromkeys(duration(pick(timing["rounds"])) for pick in (min, max))
    return " to ".join(ends)
