"""What each plot shows, in words and figures, for those who do not get the plot."""

from __future__ import annotations

from pipeline_checks.core.display import count, duration
from pipeline_checks.core.events import Record

_NO_ORDER = "A plot of the order needs a source or two epochs, and samples that can be told apart."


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
