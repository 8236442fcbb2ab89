import pytest

from pipeline_checks.api import sampling
from pipeline_checks.recording import budget


@pytest.fixture(autouse=True)
def brief_readings(monkeypatch):
    """A generous budget never runs out, and a short trial and a small sample leave it unused."""
    monkeypatch.setattr(sampling, "Trial", lambda _, epochs: budget.Trial(0.6, epochs))
    monkeypatch.setattr(sampling, "_MOST_SAMPLES", 256)
    monkeypatch.setattr(sampling, "_SAMPLES_AT_UNKNOWN_PACE", 256)
