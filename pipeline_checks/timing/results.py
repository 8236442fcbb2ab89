"""The results of timing one pipeline and of comparing several."""

from __future__ import annotations

import dataclasses
import math
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline_checks.core import arguments, events
from pipeline_checks.core.display import Table, count, duration, listing, rate
from pipeline_checks.core.findings import Finding, PipelineAssertionError, Unchecked, public
from pipeline_checks.timing import host
from pipeline_checks.timing.rounds import Race
from pipeline_checks.timing.statistics import Estimate, Verdict
from pipeline_checks.timing.tables import Measurement, Summary

FIRST_PASS = " (first pass)"
"""Ends the name under which a cached pipeline is timed without its cache."""
_MORE_TIME = "raise max_seconds, or use a quieter machine."


class InconclusiveWarning(UserWarning):
    """A slowdown could be neither shown nor ruled out. To fail on that, make it an error:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", pc.InconclusiveWarning)
    """

    __module__ = "pipeline_checks"


def undecided(finding: Finding, *, strict: bool = False) -> None:
    """Warn, at the user's line, of a question left open; or fail if that was asked for."""
    if strict or host.strict:
        raise PipelineAssertionError([finding])
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pipeline_checks."):
        level, frame = level + 1, frame.f_back
    warnings.warn(str(finding), InconclusiveWarning, stacklevel=level)


@dataclass(frozen=True, repr=False)
class Timing(Measurement):
    """How fast one pipeline is. In a comparison it also has a speed-up and a verdict.

    Attributes:
        samples, batches: What one pass holds.
        seconds, samples_per_second: Of the median round.
        rounds: The seconds that each timed pass took.
        first_batch_seconds: The wait for the first batch, which includes making the iterator.
        batch_seconds: The wait for a later batch, by percentile: 50, 90 and 99.
        wait_share: With a step, the share of the time that the loop waits for data.
        warm_cache: Whether a cache was warm; None if the warm-up may not have filled it.
        speedup, interval, verdict: Against the baseline of a comparison.
        first_pass: In a comparison, the `Timing` of a cached pipeline while its cache is empty.
        round_samples: Where a round read only the start of a pass: about how many samples.
        is_partial: True if not even the warm-up had the time for a whole pass.

    >>> batches = np.split(np.arange(100), 10)
    >>> timing = pc.compare({"a": batches, "b": batches}, max_seconds=0.1)["b"]
    >>> timing.samples, timing.batches
    (100, 10)
    """

    samples: int
    batches: int
    rounds: tuple[float, ...]
    first_batch_seconds: float
    batch_seconds: Mapping[int, float]
    wait_share: float | None
    device: str
    warm_cache: bool | None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    verdict: Verdict | None = None
    first_pass: Timing | None = None
    round_samples: int | None = None
    is_partial: bool = False

    @property
    def seconds(self) -> float:
        """The median round."""
        return statistics.median(self.rounds)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds

    def _facts(self) -> dict[str, Any]:
        bounded = self.interval is not None and math.isfinite(self.interval[1])
        return {
            "kind": "timing",
            **vars(self),
            "first_pass": self.first_pass and self.first_pass._facts(),
            "batch_seconds": {str(key): value for key, value in self.batch_seconds.items()},
            "interval": self.interval if bounded else None,
            "samples_per_second": self.samples_per_second,
        }

    def _summary(self) -> Summary:
        cells = {"samples": f"{self.samples:,}", "batches": f"{self.batches:,}", **self._cells()}
        cells |= {f"batch p{key}": duration(value) for key, value in self.batch_seconds.items()}
        title = f"{self._rounds()} on {self.device}"
        return Summary(title, Table(list(cells), [list(cells.values())]), self._notes(""))

    def _cells(self) -> dict[str, str]:
        waits = {} if self.wait_share is None else {"waiting": f"{self.wait_share:.0%}"}
        first = duration(self.first_batch_seconds)
        return {"samples/s": rate(self.samples_per_second), "first batch": first, **waits}

    def _notes(self, prefix: str) -> list[str]:
        may_be_cold, is_partial = self.warm_cache is None, self.is_partial
        notes = {
            "its cache may be cold: a pass cut short, or a rebuild, leaves it so.": may_be_cold,
            "warm cache: a first epoch will take longer.": self.warm_cache and not self.first_pass,
            "a pass outlasts the budget: its start was timed, its data not compared.": is_partial,
        }
        return [prefix + note for note, applies in notes.items() if applies]

    def _rounds(self) -> str:
        part = (
            f" of start-up and {count(self.round_samples, 'sample')}" if self.round_samples else ""
        )
        return count(len(self.rounds), "round") + part


class Comparison(Measurement, Mapping[str, Timing]):
    """Each variant's `Timing` by name, with its speed-up over the baseline. It prints as a table.

    >>> batches = np.split(np.arange(100), 10)
    >>> comparison = pc.compare({"old": batches, "new": batches}, max_seconds=0.1)
    >>> list(comparison), comparison.baseline
    (['old', 'new'], 'old')
    """

    def __init__(
        self, timings: Mapping[str, Timing], baseline: str, tolerance: float, race: Race | None
    ) -> None:
        self.baseline = baseline
        self.tolerance = tolerance
        self._timings = dict(timings)
        self._race = race
        self._timed = race is not None
        self._update()

    def __getitem__(self, name: str) -> Timing:
        return self._timings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._timings)

    def __len__(self) -> int:
        return len(self._timings)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_race": None}  # the race holds the pipelines

    @public
    def assert_faster(self, name: str, by: float = 1) -> None:
        """`name` is faster than the baseline beyond the tolerance, and at least `by` times as fast.

        If the rounds so far cannot tell, more are taken, up to `max_seconds` in all.
        """
        if arguments.positive("by", by) < 1:
            raise ValueError(f"by is {by}; pass a speed-up of at least 1, such as 1.5.")
        needed = max(by, 1 + self.tolerance)

        def shown(found: Estimate) -> bool:
            return found.verdict(self.tolerance) == "faster" and found.low > by

        found = self._settle(name, lambda found: shown(found) or found.high <= needed)
        if found is None or shown(found):
            return
        message = f"{self._describe(name, found)}, and it must be at least {needed:g} times."
        if found.high <= needed:
            raise PipelineAssertionError([self._slower(message)])
        raise PipelineAssertionError([Finding("undecided", message, fix=_MORE_TIME)])

    @public
    def assert_not_slower(self, name: str, *, strict: bool = False) -> None:
        """`name` is not slower than the baseline beyond the tolerance.

        If that can be neither shown nor ruled out, this warns, or with `strict` fails.
        """
        found = self._settle(name, lambda found: slowdown_settled(found, self.tolerance))
        cold = self[name].first_pass
        if cold and cold.verdict == "slower" and self[self.baseline].first_pass:
            message = (
                f"in its first pass, which fills the cache, {name!r} is {cold.speedup:.2f} times "
                f"as fast as {self.baseline!r}."
            )
            raise PipelineAssertionError([self._slower(message)])
        if found is None or found.not_slower(self.tolerance):
            return
        facts, limit = self._describe(name, found), f"the tolerance of {self.tolerance * 100:g}%"
        if found.verdict(self.tolerance) == "slower":
            raise PipelineAssertionError([self._slower(f"{facts}, which is beyond {limit}.")])
        message = f"{facts}, so it may be slower beyond {limit}."
        undecided(Finding("undecided", message, fix=_MORE_TIME), strict=strict)

    def _settle(self, name: str, settled: Callable[[Estimate], bool]) -> Estimate | None:
        """The estimate for `name`, after any rounds that it needs. None if timing is off."""
        others = [other for other in self if other != self.baseline]
        if name not in others:
            what = "is the baseline" if name == self.baseline else "is not a variant"
            raise ValueError(f"{name!r} {what}; pass one of {listing(map(repr, others))}.")
        if not self._timed:
            reason = f"the speed of {name!r} was not judged, because benchmarks are disabled."
            events.note(str(Unchecked("undecided", reason, "--benchmark-enable")))
            return None
        self._refine(lambda estimates: settled(estimates[name]))
        return self._estimate(name)

    def _refine(self, settled: Callable[[Mapping[str, Estimate]], bool]) -> None:
        if self._race is not None:
            self._race.run(settled)
            self._update()

    def _estimate(self, name: str) -> Estimate:
        timing = self[name]
        assert timing.speedup is not None and timing.interval is not None
        return Estimate(timing.speedup, *timing.interval)

    def _update(self) -> None:
        base_rate = self[self.baseline].samples_per_second
        for name, timing in self._timings.items():
            if name == self.baseline:
                found = Estimate(1.0, 1.0, 1.0)
            elif self._race is None:
                found = Estimate(timing.samples_per_second / base_rate)
            else:
                found = self._race.estimates[name]
            self._timings[name] = dataclasses.replace(
                timing,
                rounds=tuple(self._race.seconds[name]) if self._race else timing.rounds,
                speedup=found.value,
                interval=(found.low, found.high),
                verdict=found.verdict(self.tolerance),
                round_samples=self._race.samples if self._race else None,
            )

    def _describe(self, name: str, found: Estimate) -> str:
        return (
            f"{name!r} is {found.value:.2f} times as fast as {self.baseline!r} "
            f"({found.span()} after {count(len(self[name].rounds), 'round')})"
        )

    def _slower(self, message: str) -> Finding:
        fix = "pc.profile(pipeline) shows where the time goes."
        return Finding("slower", f"{message}\n\n{self._summary().table.text()}\n", fix=fix)

    def _facts(self) -> dict[str, Any]:
        return {
            "kind": "comparison",
            "baseline": self.baseline,
            "tolerance": self.tolerance,
            "variants": {name: timing._facts() for name, timing in self.items()},
        }

    def _summary(self) -> Summary:
        rows = []
        for name, warm in self.items():
            for title, timing in ((name, warm), (name + FIRST_PASS, warm.first_pass)):
                if timing and timing.speedup and timing.interval:
                    span = Estimate(timing.speedup, *timing.interval).span()
                    judged = ["", "baseline"] if name == self.baseline else [span, timing.verdict]
                    cells = [f"{timing.samples:,}", *timing._cells().values()]
                    rows.append([title, *cells, f"{timing.speedup:.2f}x", *map(str, judged)])
        base = self[self.baseline]
        header = ["variant", "samples", *base._cells(), "speed-up", "interval", "verdict"]
        devices = listing(dict.fromkeys(timing.device for timing in self.values()))
        title = f"{base._rounds()} on {devices}"
        notes = [note for name, timing in self.items() for note in timing._notes(f"{name}: ")]
        return Summary(f"{title}, tolerance {self.tolerance * 100:g}%", Table(header, rows), notes)


def slowdown_settled(found: Estimate, tolerance: float) -> bool:
    return found.not_slower(tolerance) or found.verdict(tolerance) == "slower"
