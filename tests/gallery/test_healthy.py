"""The audit raises no false alarm. Set HEALTHY_SEEDS=20 to try each pipeline on twenty seeds."""

import os

import pytest

import pipeline_checks as pc
from fixtures import without_hints
from fixtures.healthy import PIPELINES

SEEDS = range(int(os.environ.get("HEALTHY_SEEDS", "1")))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:keras.src.legacy.preprocessing.image")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stated", [dict, without_hints], ids=["hints", "no-hints"])
@pytest.mark.parametrize("name", PIPELINES)
def test_audit_is_silent(name, stated, seed, tmp_path):
    report = pc.audit(**stated(PIPELINES[name](tmp_path, seed)))
    assert not report.findings, str(report)
