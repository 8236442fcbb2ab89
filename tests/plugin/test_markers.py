import pytest

from pipeline_checks.plugin import markers

SUITE = """
import os, sys
import pytest

# A machine with no framework has no GPU either, whatever this one has.
sys.modules.update(torch=None, tensorflow=None, jax=None)

@pytest.mark.cpu
@pytest.mark.gpu
def test_both(pipeline_device):
    assert (pipeline_device, pipeline_device.tensorflow) == ("cpu", "/CPU:0")

@pytest.mark.gpu
class TestInherited:
    @pytest.mark.cpu
    def test_it(self, pipeline_benchmark):
        assert pipeline_benchmark([[1, 2], [3]]).device == "cpu:0"

def test_unmarked(pipeline_device):
    assert pipeline_device.torch == "cpu"

@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.gpu)])
def test_marked_case(pipeline_device, size):
    assert pipeline_device == "gpu"

@pytest.mark.gpu
def test_somebody_elses_marker(request):
    assert not hasattr(request.node, "callspec")
"""


def test_gpu_runs_are_skipped_with_a_reason(project):
    project.makepyfile(test_it=SUITE)
    result = project.go("-rs", "--strict-markers", "--benchmark-disable")
    result.assert_outcomes(passed=4, skipped=3)
    result.stdout.fnmatch_lines(["SKIPPED*needs a GPU: *"])


def test_they_fail_if_a_gpu_is_required(project):
    project.makepyfile(test_it=SUITE)
    result = project.go("--pipeline-require-gpu", "--benchmark-disable")
    result.assert_outcomes(passed=4, errors=3)
    assert result.ret == 1


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("cpu", ["test_both[cpu]", "test_it[cpu]"]),
        ("not gpu", ["test_both[cpu]", "test_it[cpu]", "test_unmarked"]),
    ],
)
def test_a_marker_selects_only_its_own_run(project, expression, expected):
    project.makepyfile(test_it=SUITE)
    lines = project.go("--collect-only", "-q", "-m", expression).outlines
    assert [line.split("::")[-1] for line in lines if "::" in line] == expected


@pytest.mark.parametrize(("given", "share"), [("10%", 0.1), (0.25, 0.25), (" 150% ", 1.5)])
def test_tolerances(given, share):
    assert markers.tolerance(given) == pytest.approx(share)


@pytest.mark.parametrize("given", ["10", 1, 0, "-5%", "nan", "inf%", "0,1", "", None])
def test_unclear_tolerances_are_refused(given):
    with pytest.raises(ValueError, match="pass a share"):
        markers.tolerance(given)
