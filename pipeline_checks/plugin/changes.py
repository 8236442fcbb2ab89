"""Judges speeds against earlier ones, for `--pipeline-against` and `--pipeline-compare`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline_checks.core.display import Table
from pipeline_checks.core.findings import Finding, PipelineAssertionError
from pipeline_checks.timing.results import undecided
from pipeline_checks.timing.statistics import Estimate
from pipeline_checks.timing.tables import Measurement, Summary


@dataclass(frozen=True, repr=False)
class Changes(Measurement):
    earlier: str
    """Ends the phrase "as fast as": `at main (1a2b3c4)`, `in saved.json`."""
    tolerance: float
    estimates: Mapping[str, Estimate]
    """The speed now over the earlier speed, by variant."""
    figures: Mapping[str, Sequence[str]]
    """What to show as the earlier and the present figure."""
    cause: str = ""

    def enforce(self) -> None:
        """Fail if any variant is slower, and warn of those that may be."""
        slower, open_ = [], []
        limit = f"the tolerance of {self.tolerance * 100:g}%"
        for name, found in self.estimates.items():
            facts = (
                f"{name!r} is {found.value:.2f} times as fast as {self.earlier} ({found.span()})"
            )
            if found.verdict(self.tolerance) == "slower":
                fix = (
                    "pc.profile(pipeline) shows where the time goes. If it is meant, allow it "
                    "with @pytest.mark.pipeline_tolerance."
                )
                message = f"{facts}, which is beyond {limit}."
                slower.append(Finding("slower", message, cause=self.cause, fix=fix))
            elif not found.not_slower(self.tolerance):
                fix = "raise max_seconds, or use a quieter machine."
                open_.append(Finding("undecided", f"{facts}, so it may be beyond {limit}.", fix))
        if slower:
            raise PipelineAssertionError(slower)
        for finding in open_:
            undecided(finding)

    def _verdict(self, found: Estimate) -> str:
        verdict = found.verdict(self.tolerance)
        ruled_out = verdict == "inconclusive" and found.not_slower(self.tolerance)
        return "not slower" if ruled_out else verdict

    def _facts(self) -> dict[str, Any]:
        variants = {
            name: {
                "speedup": found.value,
                "interval": [found.low, found.high] if math.isfinite(found.high) else None,
                "verdict": self._verdict(found),
            }
            for name, found in self.estimates.items()
        }
        facts = {"earlier": self.earlier, "tolerance": self.tolerance, "variants": variants}
        return {"kind": "changes", **facts}

    def _summary(self) -> Summary:
        rows = [
            [name, *self.figures[name], f"{found.value:.2f}x", found.span(), self._verdict(found)]
            for name, found in self.estimates.items()
        ]
        header = ["variant", "then", "now", "speed-up", "interval", "verdict"]
        title = f"against the speed {self.earlier}, tolerance {self.tolerance * 100:g}%"
        return Summary(title, Table(header, rows))
