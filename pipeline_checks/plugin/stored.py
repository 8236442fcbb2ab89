"""What a row keeps in pytest-benchmark's `extra_info`, written and read back."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline_checks.timing.results import Timing
from pipeline_checks.timing.statistics import Estimate

KEY = "pipeline_checks"
FORMAT = 1
_FIELDS = (
    "samples", "batches", "samples_per_second", "first_batch_seconds",
    "batch_seconds", "wait_share", "device", "warm_cache", "speedup", "interval", "verdict",
)  # fmt: skip


class DamagedError(Exception):
    """The message ends a sentence that begins with the file's name."""


@dataclass(frozen=True)
class Row:
    baseline: str | None
    speedup: Estimate | None
    """None for a baseline, and for a pipeline that was timed alone."""


def extra_info(timing: Timing, variant: str | None, baseline: str | None) -> dict[str, Any]:
    facts = timing._facts()
    described = {"format": FORMAT, "variant": variant, "baseline": baseline}
    return {KEY: described | {field: facts[field] for field in _FIELDS}}


def read(path: Path) -> dict[str, Row]:
    """Our rows in a saved run, by their full names."""
    try:
        run = json.loads(content := path.read_bytes())
    except OSError as error:
        raise DamagedError(f"cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        where = f"is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        raise DamagedError(where if content.strip() else "is empty") from None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"is not JSON text: {error}") from None
    entries = run.get("benchmarks") if isinstance(run, dict) else None
    if not isinstance(entries, list):
        raise DamagedError('has no list called "benchmarks", so pytest-benchmark did not write it')
    rows = {}
    for number, entry in enumerate(entries, 1):
        name = entry.get("fullname") if isinstance(entry, dict) else None
        if not isinstance(name, str) or not isinstance(entry.get("extra_info"), dict):
            raise DamagedError(f'has no "fullname" or no "extra_info" in benchmark {number}')
        if KEY in entry["extra_info"]:
            if name in rows:
                raise DamagedError(f"has two rows called {name!r}")
            rows[name] = _row(name, entry["extra_info"][KEY])
    if not any(row.speedup for row in rows.values()):
        raise DamagedError("has no row from pipeline_benchmark.compare, so it has no speed-ups")
    return rows


def _row(name: str, info: Any) -> Row:
    def bad(field: str) -> DamagedError:
        found = f"{info[field]!r} as" if field in info else "no"
        return DamagedError(f'has {found} "{field}" in row {name!r}')

    info = info if isinstance(info, dict) else {}
    if type(info.get("format")) is int and info["format"] > FORMAT:
        raise DamagedError(
            f"has format {info['format']} in row {name!r}, and this version of pipeline-checks "
            f"reads up to {FORMAT}, so it needs an upgrade"
        )
    if info.get("format") != FORMAT:
        raise bad("format")
    for field in ("variant", "baseline"):
        if not isinstance(info.get(field, 0), str | None):
            raise bad(field)
    if info["variant"] == info["baseline"]:
        return Row(info["baseline"], None)
    if not _positive(info.get("speedup")):
        raise bad("speedup")
    match info.get("interval"):
        case [low, high] if _positive(low) and _positive(high) and low <= info["speedup"] <= high:
            return Row(info["baseline"], Estimate(info["speedup"], low, high))
    raise bad("interval")


def _positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
