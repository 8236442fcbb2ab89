import pytest

from pipeline_checks.api import sampling
from pipeline_checks.recording import budget


@pytest.fixture(autouse=True)
def brief_readings(monkeypatch):
    """A generous budget never runs out, and a short trial and a small sample leave it unused."""
    monkeypatch.setattr(budget, "_TRIAL_SHARE", 0)
    monkeypatch.setattr(budget, "_TRIAL_SHARE_IF_LENGTH_UNKNOWN", 0)
    monkeypatch.setattr(budget, "_SHORTEST_TRIAL", 0.3)
    monkeypatch.setattr(sampling, "_MOST_SAMPLES", 256)
    monkeypatch.setattr(sampling, "_SAMPLES_AT_UNKNOWN_PACE", 256)
