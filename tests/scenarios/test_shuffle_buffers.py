"""Scenario 11: what the size of a shuffle buffer or queue does to the mixing."""

import numpy as np
import pytest

import pipeline_checks as pc
from fixtures.scenarios import shuffle_buffers as buffers
from tests.support import failure


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    return {n: buffers.write(folder, n) for n in (200, 5000)}


@pytest.mark.parametrize(("n", "buffer"), [(200, 10), (5000, 200)])
def test_11_buffer_much_smaller_than_the_data(files, n, buffer):
    with failure("weak-shuffle", f"shuffle({buffer})"):
        pc.assert_well_shuffled(buffers.buffered(files[n], buffer))
    pc.assert_well_shuffled(buffers.buffered(files[n], n))


def test_11_queue_that_keeps_few_samples(files):
    def queue(kept):
        return buffers.queued(files[200], min_after_dequeue=kept, capacity=kept + 20)

    stored = np.fromfile(files[200], "int32").reshape(200, -1)
    hints = {"source": (stored, stored[:, 1]), "epochs": 1}
    with failure("weak-shuffle", "epoch 1"):
        pc.assert_well_shuffled(queue(5), **hints)
    pc.assert_well_shuffled(queue(200), **hints)


def test_11_mixing_improves_with_the_buffer(files):
    sweep = (buffers.buffered(files[5000], size) for size in (1, 500, 2500, 5000))
    kept = [buffers.one_pass(batches).order_kept for batches in sweep]
    assert kept == sorted(kept, reverse=True)
    assert kept[1] > 0.9 and abs(kept[3]) < 0.1


@pytest.mark.cpu
@pytest.mark.gpu
def test_11_sweep_of_buffer_sizes(pipeline_benchmark, files):
    variants = {str(size): buffers.buffered(files[200], size) for size in (1, 20, 200)}
    result = pipeline_benchmark.compare(variants, "1", max_seconds=0.2)
    assert [timing.samples for timing in result.values()] == [200] * 3
    assert all(timing.first_batch_seconds > 0 for timing in result.values())
