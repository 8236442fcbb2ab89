"""Findings about how an epoch ended: too soon, never, or with an error."""

from __future__ import annotations

import traceback
import types
from pathlib import Path

from pipeline_checks.display import count
from pipeline_checks.findings import Finding
from pipeline_checks.recording.data import Epoch, Place

_PACKAGE = str(Path(__file__).parents[1])
_LONGEST_ERROR = 600


def _without_our_frames(error: BaseException) -> BaseException:
    entries, entry = [], error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            entries.append(entry)
        entry = entry.tb_next
    for kept in reversed(entries):
        entry = types.TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    return error.with_traceback(entry)


def raised(error: BaseException, at: Place) -> Finding:
    text = str(error).strip().expandtabs(2)
    if len(text) > _LONGEST_ERROR:  # the cause is at one end or the other
        text = f"{text[: _LONGEST_ERROR // 3]} [...] {text[-2 * _LONGEST_ERROR // 3 :]}"
    return Finding(
        "pipeline-error",
        f"{at} raised {type(error).__name__}: {text}",
        "mend the file, sample or function that the error names; its traceback is chained.",
        epoch=at.epoch,
        step=at.step,
        error=_without_our_frames(error),
    )


def stalled(stall: BaseException, at: Place, timeout: float) -> Finding:
    frames = traceback.extract_tb(_without_our_frames(stall).__traceback__)
    own = [
        f for f in frames if "site-packages" not in f.filename and "/lib/python" not in f.filename
    ]
    return Finding(
        "stalls",
        f"no batch came for {timeout:g} s at {at}.",
        "look for an endless loop or a wait that nothing ends; if it is only slow, raise timeout=.",
        f"It was waiting at {own[-1].filename}:{own[-1].lineno}." if own else "",
        epoch=at.epoch,
        step=at.step,
    )


def endless(at: Place, samples: int, why: str) -> Finding:
    return Finding(
        "never-ends",
        f"epoch {at.epoch} is still going after {count(at.step, 'batch')} "
        f"({count(samples, 'sample')}), {why}.",
        "pass steps_per_epoch, to the training loop and to this check, or make the data end.",
        epoch=at.epoch,
        step=at.step,
    )


def short(
    epochs: list[Epoch], wanted: int | None, planned: int, loop: str, length: int | None
) -> Finding | None:
    """The first epoch that has no batch, or fewer than `wanted`."""
    if epochs and not epochs[0].samples:
        return Finding(
            "empty",
            "epoch 1, step 1 finds no data: the pipeline is empty"
            + (", or an iterator that is already used up." if loop == "stream" else "."),
            "check its file pattern, filters and counts"
            + (", or pass a function that makes a new iterator." if loop == "stream" else "."),
            epoch=1,
            step=1,
        )
    number = next((n for n, e in enumerate(epochs, 1) if e.steps < (wanted or 1)), None)
    if number is None:
        return None
    got = epochs[number - 1].steps
    message = f"the data ends at {Place(number, got + 1)}"
    cause = "An iterator or generator can be read only once."
    fix = "pass a function or an object that makes a new iterator for each epoch."
    first = max(n for n in range(number) if epochs[n].fresh or not n)
    batches = sum(epoch.steps for epoch in epochs[first:number])
    if not wanted or not batches:
        message += f": epoch {number} has no batches, after {epochs[number - 2].steps:,} before it."
    else:
        message += f": the epoch gets {got:,} of its {count(wanted, 'step')}."
        restarts = loop == "restart" or (loop == "keras" and length is not None)
        cause = f"One pass over the data has {count(batches, 'batch')}."
        if restarts or planned == 1:
            fix = f"use steps_per_epoch={batches}, leave it unset, or repeat the data."
        else:
            cause += " The loop keeps one iterator from epoch to epoch" + (
                ", since it cannot know the length." if loop == "keras" else "."
            )
            fix = f"repeat the data and use steps_per_epoch={batches}"
            fix += ", or leave it unset" if loop == "keras" else ""
            share = batches // planned
            fix += f". As it is, steps_per_epoch={share} lasts {planned} epochs." if share else "."
    return Finding("runs-out", message, fix, cause, epoch=number, step=got + 1)
