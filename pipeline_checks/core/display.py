"""Numbers, tables, and the escaping that keeps users' text as text wherever it is shown."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MAX_OFFENDERS = 10

# Control characters but the line feed, direction overrides, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*_{}\[\]<>()#+!|~&$@:]")


def plain(text: object) -> str:
    """`text` with control characters spelled out, so that a terminal does not act on them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], str(text))


def one_line(text: object) -> str:
    return plain(text).replace("\n", "\\n")


def as_html(text: object) -> str:
    return html.escape(plain(text))


def in_notebook(markup: str) -> str:
    """The classes keep a notebook from setting the text between dollar signs as maths."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def as_markdown(text: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def count(number: int, noun: str) -> str:
    """`1 batch`, `1,200 batches`."""
    ending = "" if number == 1 else "es" if noun.endswith(("tch", "s")) else "s"
    return f"{number:,} {noun}{ending}"


def listing(items: Iterable[object], total: int | None = None, last: str = "and") -> str:
    """`a, b and c`, cut at ten items. `total` says how many there are if `items` is a part."""
    words = [str(item) for item in items]
    shown = words[:MAX_OFFENDERS]
    rest = (len(words) if total is None else total) - len(shown)
    if rest > 0:
        shown.append(f"{rest:,} more")
    return f" {last} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


@dataclass(frozen=True)
class Table:
    """Rows of text. The first column is set left and the others right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [[one_line(cell) for cell in row] for row in (self.header, *self.rows)]
        first, *others = (max(map(len, column)) for column in zip(*lines))
        return "\n".join(
            "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], others)]).rstrip()
            for line in lines
        )

    def markdown(self) -> str:
        lines = [[as_markdown(cell) for cell in row] for row in (self.header, *self.rows)]
        lines.insert(1, ["---", *["--:"] * (len(self.header) - 1)])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{as_html(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        return f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>"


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
