"""`[tool.pipeline-checks]`, and `--pipeline-watch`."""

import pytest

from pipeline_checks.core import settings

SUITE = """
import numpy as np, pytest, pipeline_checks as pc

X = np.random.default_rng(0).normal(size=(200, 8))

@pytest.mark.parametrize("name", ["a", "b"])
def test_frozen(name):
    pc.assert_healthy(np.split(X, 10))

def test_single_assertions_ask_for_their_property():
    with pytest.raises(AssertionError):
        pc.assert_shuffle_differs_per_epoch(np.split(X, 10))

def test_warned():
    rng = np.random.default_rng(0)
    pc.assert_healthy(lambda: [(x - x.mean()) / x.std() for x in np.split(rng.permutation(X), 10)])
"""
TRAINS = """
import pytest, torch

@pytest.mark.parametrize("shuffle", [True, False])
def test_trains(shuffle):
    loader = torch.utils.data.DataLoader(torch.randn(64, 8), 8, shuffle)
    weight = torch.zeros(8, requires_grad=True)
    for x in (x for _ in range(2) for x in loader):
        (x @ weight).sum().backward()

def test_something_else():
    assert 1 + 1 == 2
"""


def run(pytester, table, *options):
    pytester.makepyfile(test_it=SUITE)
    pytester.makepyprojecttoml(f"[tool.pipeline-checks]\n{table}")
    return pytester.runpytest_inprocess(*options)


def test_accepted_codes_stay_visible_and_stale_ones_are_pointed_out(pytester):
    result = run(pytester, 'ignore = ["frozen-shuffle", "leakage"]')
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["*Ignored: frozen-shuffle.", "*accepts leakage, which this run*"])
    result.stdout.no_fnmatch_line("*accepts frozen-shuffle*")


def test_codes_for_some_tests_and_strict(pytester):
    table = """strict = true
    [tool.pipeline-checks.per-test-ignores]
    "test_it.py::test_frozen[a]" = ["frozen-shuffle"]
    "test_gone.py" = ["skew"]"""
    run(pytester, table).assert_outcomes(passed=2, failed=2)
    run(pytester, table, "-k", "single").stdout.no_fnmatch_line("*test_gone*")
    table = 'ignore = ["frozen-shuffle"]\nper-test-ignores = {"test_gone.py" = ["skew"]}'
    run(pytester, table).stdout.fnmatch_lines(["*'test_gone.py' accepts skew*"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('ignores = ["skew"]', "no key 'ignores'. Did you mean 'ignore'?"),
        ('ignore = ["frozen_shuffle"]', "no code 'frozen_shuffle'. Did you mean 'frozen-shuffle'?"),
        ('ignore = "skew"', "ignore is 'skew'; write a list"),
        ('strict = "false"', "strict is 'false'"),
        ('per-test-ignores = {test_it.py = ["skew"]}', "in quotes"),
        ("[tool.pipeline_checks]", "[tool.pipeline_checks] is not read"),
    ],
)
def test_a_slip_is_an_error_that_names_it(pytester, table, message):
    result = run(pytester, table)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and message in result.stderr.str()


def test_a_file_from_windows(tmp_path):
    text = "[tool.pipeline-checks.per-test-ignores]\r\n'tests\\a' = ['skew']\r\n"
    (path := tmp_path / "pyproject.toml").write_bytes(text.encode("utf-8-sig"))
    assert settings.load(path).of("tests/a/test_b.py::test_c").ignore == {"skew"}
    assert not settings.load(path).of("tests/ab.py::test_c").ignore
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(settings.SettingsError, match="UTF-8"):
        settings.load(path)


def test_watch_fails_the_tests_that_train_on_faulty_data(pytester):
    pytest.importorskip("torch")
    pytester.makepyfile(TRAINS)
    result = pytester.runpytest_subprocess("--pipeline-watch")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*PipelineAssertionError: unshuffled: epochs 1 and 2*"])
