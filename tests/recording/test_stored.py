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


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(data, "FORMAT", data.FORMAT + 1)
        stored = pickle.dumps(pc.record([np.arange(4)]))
    with pytest.raises(ValueError, match="upgrade"):
        pickle.loads(stored)
