import pickle
from pathlib import Path

import numpy as np
import pytest

import pipeline_checks as pc
from pipeline_checks.recording import data
from tests.support import fails


def test_a_recording_of_format_1_opens_whole():
    stored = pickle.loads(Path(__file__).with_name("recording_format_1.pickle").read_bytes())
    source = np.arange(120.0).reshape(40, 3), np.arange(40) % 4
    pc.assert_epoch_coverage(stored, source=source)
    pc.assert_batch_spec(stored, (pc.Spec((8, 3), "float64", (0, 119)), (8,)))
    assert fails("frozen-shuffle", pc.assert_healthy, stored, source=source).stage == "cache()"


def test_a_recording_of_format_2_opens_whole():
    """It is of the first 30 of these rows, shuffled and with noise added."""
    stored = pickle.loads(Path(__file__).with_name("recording_format_2.pickle").read_bytes())
    x = np.random.default_rng(0).normal(size=(40, 8))
    pc.assert_epoch_coverage(stored, size=30)
    pc.assert_shuffle_differs_per_epoch(stored)
    assert stored.epochs[0].kept.values[(0,)].shape == (30, 8)
    leaked = fails("leakage", pc.assert_disjoint, stored, (x[28:], np.arange(28, 40) % 4))
    assert "2 of the 12" in leaked.message


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(data, "FORMAT", data.FORMAT + 1)
        stored = pickle.dumps(pc.record([np.arange(4)]))
    with pytest.raises(ValueError, match="upgrade"):
        pickle.loads(stored)
