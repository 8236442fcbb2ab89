"""Whether a pipeline delivers the same data as it does at the ref."""

from __future__ import annotations

import dataclasses
import pickle

import numpy as np

from pipeline_checks.checks.observed import Observed
from pipeline_checks.checks.same_data import Side, different_data
from pipeline_checks.checks.same_data.differences import Tolerance
from pipeline_checks.core.faults import Symptom
from pipeline_checks.core.findings import Finding, PipelineAssertionError
from pipeline_checks.plugin.against.process import Process
from pipeline_checks.timing.results import undecided
from pipeline_checks.timing.runner import Runner


def difference(name: str, runner: Runner, process: Process, label: str) -> Finding | None:
    """Its code is `undecided` where the data is random, or too long to be read."""
    ours, theirs = runner.signature(), process.ask("signature", variant=name)["signature"]
    if ours is None or theirs is None:
        message = f"the data of {name!r} was not compared with {label}: a pass outlasts the budget."
        return Finding("undecided", message, "raise max_seconds, or time a part of the data.")
    if ours and ours == theirs:
        return None
    if runner.keyed and ours and theirs:
        message = f"{name!r} delivers samples with other keys than at {label}."
        return Finding("different-data", message, _FIX)

    def at_ref() -> Observed:
        file = process.scratch / "recording"
        process.ask("observe", variant=name, file=str(file))
        return Observed(pickle.loads(file.read_bytes()))

    new, old = Side(repr(name), runner.observe(), runner.observe), Side(label, at_ref(), at_ref)
    with np.errstate(all="ignore"):
        found = different_data(new, old, Tolerance(), ordered=False)
    if found and found.symptom == Symptom.RANDOM_CONTENT and len(new.content) == len(old.content):
        message = f"the data of {name!r} cannot be compared with {label}."
        return dataclasses.replace(found, code="undecided", message=message)
    return found and dataclasses.replace(found, fix=found.fix or _FIX, examples=())


_FIX = "if the change is not meant, find the stage that treats the samples differently."


def enforce(differences: list[Finding]) -> None:
    if sure := [each for each in differences if each.code != "undecided"]:
        raise PipelineAssertionError(sure)
    for each in differences:
        undecided(each)
