import pytest

from pipeline_checks.core import events
from pipeline_checks.report import publishing


@pytest.fixture
def published(monkeypatch):
    """Whatever the test publishes, while a page is wanted."""
    results = []
    monkeypatch.setattr(events, "listeners", [results.append])
    monkeypatch.setattr(publishing, "wanted", True)
    return results
