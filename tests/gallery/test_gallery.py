"""Every gallery fault is real, the audit names it alone, and the audit is silent on its fix."""

from pathlib import Path

import pytest

import pipeline_checks as pc
from fixtures import without_hints
from fixtures.gallery import CASES
from pipeline_checks.core.faults import AUDIT_CODES

FAULTS = {name: case for name, case in CASES.items() if case.fault}
every_fault = pytest.mark.parametrize("case", FAULTS.values(), ids=FAULTS)
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def test_every_audit_code_has_a_case_here_or_among_the_tests_of_values():
    assert (len(CASES), len(FAULTS)) == (58, 50)
    of_values = "".join(path.read_text() for path in Path(__file__).parents[1].glob("values/*.py"))
    for code in set(AUDIT_CODES) - {case.fault for case in FAULTS.values()}:
        assert f'"{code}' in of_values


@every_fault
def test_symptom_shows_on_the_broken_pipeline(case, tmp_path):
    assert case.symptom(case.broken(tmp_path))


@every_fault
def test_symptom_is_gone_from_the_fix(case, tmp_path):
    assert not case.symptom(case.fixed(tmp_path))


@every_fault
def test_audit_names_the_fault(case, tmp_path):
    patience = {"timeout": 1} if case.fault == "stalls" else {}
    report = pc.audit(**case.broken(tmp_path), **patience)
    said = [each.title for each in (*report.findings, *report.warnings)]
    assert said == [case.fault], str(report)
    assert all(finding.location for finding in report.findings)


@every_case
def test_audit_is_silent_on_the_fix(case, tmp_path):
    report = pc.audit(**case.fixed(tmp_path))
    assert not report.findings, str(report)


@every_case
def test_audit_is_silent_on_the_fix_without_hints(case, tmp_path):
    report = pc.audit(**without_hints(case.fixed(tmp_path)))
    assert not report.findings, str(report)


NEED_HINTS = {
    "numpy_shuffle_result_discarded",
    "image_dir_labels_in_walk_order",
    "timeseries_input_trimmed_twice",
    "torch_images_and_masks_listed_apart",
}


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in NEED_HINTS])
def test_audit_names_the_fault_without_hints(name, tmp_path):
    case = FAULTS[name]
    patience = {"timeout": 1} if case.fault == "stalls" else {}
    report = pc.audit(**without_hints(case.broken(tmp_path)), **patience)
    assert case.fault in [each.code for each in (*report.findings, *report.warnings)], str(report)
