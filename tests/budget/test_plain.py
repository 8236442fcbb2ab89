"""`max_seconds` for pipelines that have no ids, and for the judging."""

import inspect
import threading

import numpy as np
import pytest

import pipeline_checks as pc
from pipeline_checks.api import checklist
from pipeline_checks.checks.registry import Check
from pipeline_checks.recording import budget
from tests.budget.slow import SIZE, load

ASSERTIONS = [name for name in pc.__all__ if name.startswith("assert_")]
ASSERTIONS.remove("assert_no_graph_growth")  # it reads no pipeline


def long():
    return (np.stack([load(row), load(row + 1)]) for row in range(0, SIZE, 2))


@pytest.mark.parametrize("name", ASSERTIONS)
def test_every_assertion_takes_a_budget(name):
    assert "max_seconds" in inspect.signature(getattr(pc, name)).parameters


@pytest.mark.parametrize(
    "assertion",
    [
        lambda **more: pc.assert_epoch_coverage(long, size=SIZE, **more),
        lambda **more: pc.assert_batch_count(long, SIZE // 2, **more),
        lambda **more: pc.assert_batch_size(long, 2, **more),
        lambda **more: pc.assert_stable(long, **more),
        lambda **more: pc.assert_shuffle_differs_per_epoch(long, **more),
        lambda **more: pc.assert_augmentation_varies(long, **more),
        lambda **more: pc.assert_same_data(long, long, **more),
        lambda **more: pc.assert_disjoint(long, long, **more),
        lambda **more: pc.assert_memory_bounded(long, **more),
        lambda **more: pc.assert_resumable(long, **more),
        lambda **more: pc.assert_same_outputs(abs, abs, over=long, **more),
    ],
)
def test_an_assertion_that_saw_only_a_prefix_is_undecided(assertion):
    with pytest.raises(pc.PipelineAssertionError, match="^undecided") as failure:
        assertion(max_seconds=0.2)
    assert "more max_seconds=" in str(failure.value)


def test_a_fault_in_the_prefix_is_named():
    with pytest.raises(pc.PipelineAssertionError, match="^bad-shape"):
        pc.assert_batch_size(long, 3, max_seconds=1)


def test_the_loss_is_judged_on_the_steps_that_fit():
    with pytest.raises(pc.PipelineAssertionError, match="^not-learning"):
        pc.assert_loss_decreases(lambda _: 0.69, long, max_seconds=1.5)


def test_waiting_is_judged_on_the_start_of_a_long_pass():
    with pytest.raises(pc.PipelineAssertionError, match=r"^input-bound"):
        pc.assert_not_input_bound(long, step=len, max_seconds=1)


def test_data_that_fits_is_read_whole():
    rng = np.random.default_rng(0)
    report = pc.audit(lambda: np.split(rng.permutation(100), 10), size=100, max_seconds=30)
    assert (report.findings, report.unchecked, report.notes) == ([], [], [])


def test_judging_is_cut_short_too(monkeypatch):
    def endless(_):
        yield threading.Event().wait()

    monkeypatch.setattr(budget, "_LEAST_GRACE", 0.1)
    checks = (*checklist.OF_ONE_PIPELINE, Check(("skew",), endless))
    monkeypatch.setattr(checklist, "OF_ONE_PIPELINE", checks)
    report = pc.audit([np.array([[np.nan, 1.0]])], max_seconds=1)
    assert [finding.code for finding in report.findings] == ["non-finite"]
    assert "time ran out while judging" in str(report)


@pytest.mark.parametrize("seconds", [0, -1, "5", float("nan")])
def test_a_bad_budget_is_refused(seconds):
    with pytest.raises((TypeError, ValueError), match="max_seconds"):
        pc.assert_batch_count([np.arange(4)], 1, max_seconds=seconds)
