"""Interleaved rounds that go on until a question is settled or time is up."""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from pipeline_checks.recording.progress import Progress
from pipeline_checks.timing import host
from pipeline_checks.timing.statistics import Estimate, estimate, risk_at

MIN_ROUNDS = 5
MAX_ROUNDS = 2_000
# The first look waits for enough rounds to rank, over long enough to see the machine's moods.
_FIRST_LOOK_ROUNDS = 16
_FIRST_LOOK_SECONDS = 0.2
_LOOK_SPACING = 1.4


class Entrant(Protocol):
    @property
    def samples(self) -> int: ...

    def round(self) -> float:
        """Make one pass, and return the seconds that it took."""

    def rest(self) -> None:
        """Release what the passes have left running."""


@contextlib.contextmanager
def measuring(*entrants: Entrant) -> Iterator[None]:
    """Has the machine alone, and leaves nothing running."""
    with host.alone(), contextlib.ExitStack() as stack:
        for entrant in entrants:
            stack.callback(entrant.rest)
        yield


class Race:
    """Times entrants in turn, and estimates the speed of some against that of their baselines."""

    def __init__(
        self,
        entrants: Mapping[str, Entrant],
        baselines: Mapping[str, str],
        max_seconds: float,
        *,
        seed: int | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.entrants = entrants
        self.baselines = baselines
        self.max_seconds = max_seconds
        self.seconds: dict[str, list[float]] = {name: [] for name in entrants}
        self.estimates: dict[str, Estimate] = {}
        self.rounds = 0
        self.elapsed = 0.0
        self.over = False
        self._looks = 0
        self._next_look = _FIRST_LOOK_ROUNDS
        self._order = list(entrants)
        self._random = random.Random(seed)  # never the global one, which is the user's
        self._clock = clock

    def run(self, settled: Callable[[Mapping[str, Estimate]], bool]) -> None:
        """Add rounds until `settled` says so or time is up. It can be called again, for more."""
        with measuring(*self.entrants.values()), contextlib.closing(Progress()) as progress:
            while not self.over and not (self.estimates and settled(self.estimates)):
                self._advance(progress)

    def _advance(self, progress: Progress) -> None:
        """Add rounds up to the next look, and take it."""
        while True:
            self._round()
            if progress.due:
                progress.show(f"timing for up to {self.max_seconds:g} s: round {self.rounds:,}")
            no_time = self.elapsed * (1 + 1 / self.rounds) > self.max_seconds
            if self.rounds >= MAX_ROUNDS or (no_time and self.rounds >= MIN_ROUNDS):
                self.over = True
                return self._look(None)
            if self.rounds >= self._next_look and self.elapsed >= _FIRST_LOOK_SECONDS:
                self._looks += 1
                self._next_look = math.ceil(self.rounds * _LOOK_SPACING)
                return self._look(self._looks)

    def _round(self) -> None:
        # Each random order is followed by its mirror image, so that going first helps nobody.
        if self.rounds % 2:
            self._order.reverse()
        else:
            self._random.shuffle(self._order)
        start = self._clock()
        taken = {name: self.entrants[name].round() for name in self._order}
        self.elapsed += self._clock() - start
        self.rounds += 1
        for name, seconds in taken.items():
            self.seconds[name].append(seconds)

    def _look(self, look: int | None) -> None:
        for name, baseline in self.baselines.items():
            scale = self.entrants[name].samples / self.entrants[baseline].samples
            pairs = zip(self.seconds[baseline], self.seconds[name])
            ratios = [scale * theirs / ours for theirs, ours in pairs]
            self.estimates[name] = estimate(ratios, risk_at(look, len(self.baselines)))
