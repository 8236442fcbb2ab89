import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pipeline_checks as pc
from pipeline_checks.recording import storage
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
        later.setattr(storage, "FORMAT", storage.FORMAT + 1)
        stored = pickle.dumps(pc.record([np.arange(4)]))
    with pytest.raises(ValueError, match="upgrade"):
        pickle.loads(stored)


@pytest.mark.parametrize("stored_again", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_every_part_of_an_earlier_recording_opens(version, stored_again):
    stored = pickle.loads(
        Path(__file__).with_name(f"recordings_format_{version}.pickle").read_bytes()
    )
    if stored_again:
        stored = pickle.loads(pickle.dumps(stored))
    assert fails("missing-samples", pc.assert_epoch_coverage, stored["tf"]).stage.startswith(
        "batch"
    )
    assert fails("runs-out", pc.assert_no_out_of_range, stored["short"]).step == 5
    assert [leaf.padding for leaf in stored["padded"].leaves.values()] == [(False, 1)]
    pc.assert_epoch_coverage(
        stored["table"], source={f"c{n}": np.arange(24) * n for n in range(17)}
    )
    pc.assert_epoch_coverage(stored["sparse"], size=24)


def test_an_earlier_recording_opens_in_a_process_that_has_imported_nothing():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    for path in Path(__file__).parent.glob("recording_format_*.pickle"):
        assert b"<Recording of" in subprocess.check_output([sys.executable, "-c", code, path])


def test_a_stored_recording_names_no_module_of_ours():
    batches = [{"type": np.arange(4), "text": list("abcd"), "x": np.ones((4, 3))}]
    recording = pc.record(batches, steps_per_epoch=2)
    stored = pickle.dumps(recording, protocol=2)
    names = {name for op, name, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert {name for name in names if "pipeline" in name} == {"pipeline_checks Recording"}
    opened = pickle.loads(stored)
    assert opened.fault == recording.fault and list(opened.leaves) == list(recording.leaves)
    assert np.array_equal(opened.epochs[0].ids, recording.epochs[0].ids)
