"""What a report says was checked, where its findings point, and what it may leave out."""

import inspect

import numpy as np
import pytest

import pipeline_checks as pc
from pipeline_checks.api import checklist
from pipeline_checks.core.faults import AUDIT_CODES, TOPICS
from tests.support import batches, fails, table

X, Y = table(400)


def test_every_code_of_the_audit_has_a_check_and_a_topic():
    checks = (*checklist.OF_ONE_PIPELINE, *checklist.OF_TWO_SPLITS)
    of_several = {"leakage", "irreproducible", *TOPICS["shards"]}
    assert {code for check in checks for code in check.codes} | of_several == {*AUDIT_CODES}
    assert sorted(code for codes in TOPICS.values() for code in codes) == sorted(AUDIT_CODES)


def test_a_clean_report_says_what_was_read_and_checked():
    report = pc.audit((X, Y), validation_split=0.2)
    assert {"missing-samples", "frozen-shuffle", "leakage", "skew"} <= {*report.checked}
    assert not {"bad-tokens", "augmented-apart", "shard-overlap"} & {*report.checked}
    assert "320 samples, 3 epochs seen. Validation: 80 samples, 2 epochs seen." in str(report)
    assert f"({len(report.checked)} checks)." in str(report) and "coverage, shuffle" in str(report)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({}, "missing-samples"),
        ({"epochs": 1}, "frozen-shuffle"),
        ({"epochs": 1}, "batch-dependent"),
    ],
)
def test_too_little_evidence_is_unchecked(arguments, code):
    report = pc.audit(batches((X, Y)), **arguments)
    assert code not in report.checked and code in [each.code for each in report.unchecked]
    assert code in pc.audit(batches((X, Y)), size=400).checked


def test_nothing_counts_as_checked_after_an_error():
    report = pc.audit(lambda: (X[: 1 // n] for n in (1, 0)))
    assert report.checked == ["pipeline-error"]


def test_a_finding_points_at_the_function_that_makes_the_pipeline():
    def frozen():
        return [(X[at : at + 20], Y[at : at + 20]) for at in range(0, 400, 20)]

    line = f"test_report.py:{frozen.__code__.co_firstlineno}"
    assert pc.audit(frozen).findings[0].location.endswith(line)
    assert line in str(fails("frozen-shuffle", pc.assert_shuffle_differs_per_epoch, frozen))


def test_a_finding_on_plain_arrays_points_at_the_call():
    found = pc.audit((X, Y), validation=(X[:50], Y[:50])).findings[0]
    assert found.location.endswith(f"test_report.py:{inspect.currentframe().f_lineno - 1}")
    assert (found.code, found.affected, found.total) == ("leakage", 50, 50)


def test_two_checks_with_one_name_are_two_findings():
    checks = [lambda batch: batch[0].min() > 0, lambda batch: batch[0].max() < 0]
    assert len(pc.audit((X, Y), checks=checks).findings) == 2


def test_a_warning_on_one_split_does_not_hide_a_finding_on_the_other():
    tokens = np.random.default_rng(0).integers(3, 900, (300, 33))
    train = {"input_ids": tokens[:200, :-1], "labels": tokens[:200, 1:]}
    held_out = [{"input_ids": tokens[200:, :-1], "labels": np.full((100, 32), -100)}]
    report = pc.audit((train,), batch_size=20, validation=held_out, labels="labels")
    assert "bad-labels" in [finding.code for finding in report.findings]


@pytest.mark.parametrize("arguments", [{"ignore": None}, {"max_seconds": float("inf")}])
def test_arguments_that_mean_no_limit(arguments):
    assert not pc.audit((X, Y), **arguments).findings
