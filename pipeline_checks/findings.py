"""What a check finds, and the exception that carries it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ParamSpec, TypeVar

from pipeline_checks import events
from pipeline_checks.display import one_line, plain

# Root causes come before what they can cause, and reports keep this order.
AUDIT_CODES = (
    "pipeline-error", "stalls", "empty", "never-ends", "runs-out",
    "bad-shape", "aliased-batches", "misaligned", "leakage", "shard-overlap", "uneven-shards",
    "collapsed-sampler", "unstable-eval", "duplicate-samples", "extra-samples", "missing-samples",
    "non-finite", "skew", "unshuffled", "frozen-shuffle", "frozen-batches", "weak-shuffle",
    "frozen-augmentation", "irreproducible",
)  # fmt: skip
# Only an assertion gives these.
ASSERTION_CODES = (
    "wrong-device", "not-learning", "not-resumable", "too-much-memory", "graph-growth",
    "input-bound", "different-data", "slower", "undecided",
)  # fmt: skip

_DIAGRAM_WIDTH = 92


@dataclass(frozen=True)
class Finding:
    """One fault: what happened, and where known the stage that causes it, why, and the fix."""

    code: str
    message: str
    fix: str = ""
    cause: str = ""
    stages: tuple[str, ...] = ()
    """The labels of the pipeline's stages, source first."""
    at: int | None = None
    """The guilty one's index in `stages`."""
    epoch: int | None = None
    step: int | None = None
    """Epochs and steps count from 1."""
    error: BaseException | None = field(default=None, compare=False, repr=False)
    """What the pipeline raised, if it did."""

    @property
    def stage(self) -> str | None:
        return None if self.at is None else self.stages[self.at]

    def _record_(self) -> events.Record:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}

    @classmethod
    def _from_record(cls, record: events.Record) -> Finding:
        return cls(**{**record, "stages": tuple(record["stages"])})

    def diagram(self) -> str:
        """The stages, wrapped to a terminal's width, with the guilty one underlined."""
        lines, marks = [""], {}
        for index, label in enumerate(map(one_line, self.stages)):
            if lines[-1] and len(lines[-1]) + len(label) > _DIAGRAM_WIDTH:
                lines.append(" ")
            lines[-1] += " > " if index else ""
            if index == self.at:
                marks[len(lines) - 1] = "\n" + " " * len(lines[-1]) + "^" * len(label)
            lines[-1] += label
        return "\n".join(line + marks.get(number, "") for number, line in enumerate(lines))

    def __str__(self) -> str:
        lines = [f"{self.code}: {self.message}".replace("\n", "\n  ")]
        if self.stages:
            lines += ["", *(f"    {line}" for line in self.diagram().splitlines())]
        lines += [f"  {self.cause}"] if self.cause else []
        lines += [f"  Fix: {self.fix}"] if self.fix else []
        return plain("\n".join(lines))


@dataclass(frozen=True)
class Unchecked:
    """A question that could not be decided, and the argument that would decide it."""

    code: str
    reason: str
    needs: str

    def __str__(self) -> str:
        return one_line(f"{self.code}: {self.reason} Pass {self.needs} to decide it.")


class PipelineAssertionError(AssertionError):
    """A pipeline failed a check. `findings` lists the faults, root causes first."""

    __module__ = "pipeline_checks"

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(findings)
        super().__init__("\n\n".join(map(str, self.findings)))
        errors = [finding.error for finding in self.findings if finding.error is not None]
        if errors:
            self.__cause__ = errors[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings,)


_P = ParamSpec("_P")
_R = TypeVar("_R")


def public(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark an entry point: its failures are published, and show no frame of this library."""

    @functools.wraps(function)
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except PipelineAssertionError as failure:
            events.publish({"kind": "report", "findings": [f._record_() for f in failure.findings]})
            failure.__traceback__ = None
            raise  # a bare raise does not add this frame again

    return entry
