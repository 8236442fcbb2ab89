import pytest

from tests.plugin.repository import Repository

SIMULATED = '''
"""Pipelines that spend time on a simulated clock, so that their speeds are exact."""
import itertools

from pipeline_checks.timing import passes

now = [0.0]
passes.perf_counter = lambda: now[0]


class Costs:
    """Four batches of five samples. Successive passes take the given times in turn."""

    def __init__(self, *seconds):
        self.seconds = itertools.cycle(seconds)

    def __iter__(self):
        import numpy as np

        seconds = next(self.seconds)
        for batch in np.arange(20.0).reshape(4, 5, 1):
            now[0] += seconds / 4
            yield batch
'''


@pytest.fixture
def project(pytester, monkeypatch):
    """An empty project with `simulated.py`. `project.go(...)` runs pytest in a new process."""
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    pytester.makepyfile(simulated=SIMULATED)
    pytester.go = lambda *options: pytester.runpytest_subprocess(*options, timeout=600)
    return pytester


@pytest.fixture
def repository(project, monkeypatch, tmp_path):
    return Repository(project, monkeypatch, tmp_path)
