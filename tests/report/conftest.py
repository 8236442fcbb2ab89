import pytest

from pipeline_checks import events
from pipeline_checks.report import examined


@pytest.fixture
def published(monkeypatch):
    """Whatever the test publishes, while a page is wanted."""
    results = []
    monkeypatch.setattr(events, "listeners", [results.append])
    monkeypatch.setattr(examined, "wanted", True)
    return results
