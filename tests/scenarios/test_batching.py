"""Scenarios 3, 4, 6, 8, 13 and 14: how samples are cut into batches and epochs."""

import itertools

import numpy as np
import pytest

import pipeline_checks as pc
from fixtures import data
from fixtures.scenarios import hdf5_patches, numpy_loops, step_counts
from tests.support import failure


def test_03_each_chunk_loses_its_last_row(tmp_path):
    path = numpy_loops.write_big_table(tmp_path)
    with failure("missing-samples", "199, 399, 599, 799 and 999", "one in every 200"):
        pc.assert_epoch_coverage(numpy_loops.chunks(path, broken=True), source=np.load(path))
    pc.assert_epoch_coverage(numpy_loops.chunks(path, broken=False), source=np.load(path))


def test_04_rows_drawn_with_replacement():
    source = data.table(640)
    hints = {"source": source, "steps_per_epoch": 20}
    with failure("duplicate-samples", "640"):
        pc.assert_epoch_coverage(numpy_loops.drawn_rows(source, replace=True), **hints)
    pc.assert_epoch_coverage(numpy_loops.drawn_rows(source), **hints)


def test_04_one_buffer_refilled():
    source = data.table(640)
    with failure("aliased-batches", "step 2"):
        pc.assert_healthy(numpy_loops.drawn_rows(source, one_buffer=True), steps_per_epoch=20)
    pc.assert_healthy(numpy_loops.drawn_rows(source), steps_per_epoch=20)


def test_06_five_hundred_steps_run_out_at_469():
    with failure("runs-out", "469 of its 500", "steps_per_epoch=469"):
        pc.assert_no_out_of_range(step_counts.dataset(), steps_per_epoch=500, epochs=2)
    pc.assert_no_out_of_range(step_counts.dataset(), steps_per_epoch=469, epochs=2)


def test_06_with_468_steps_96_samples_are_left_over():
    dataset = step_counts.dataset()
    with failure("extra-samples", "469 batches, not 468"):
        pc.assert_batch_count(dataset, 468)
    pc.assert_batch_count(dataset, 469)
    with failure("missing-samples", "96 never came"):
        pc.assert_epoch_coverage(dataset, size=60_000, steps_per_epoch=468, epochs=1)
    pc.assert_epoch_coverage(dataset, size=60_000, steps_per_epoch=469, epochs=1)


def test_06_keras_makes_the_left_over_batch_a_whole_epoch():
    with failure("runs-out", "epoch 2", "1 of its 468", "steps_per_epoch=469"):
        pc.assert_no_out_of_range(step_counts.dataset(), steps_per_epoch=468, epochs=2)


def test_06_repeat_without_steps_never_ends():
    endless = step_counts.dataset().repeat()
    with failure("never-ends", "steps_per_epoch=469"):
        pc.assert_no_out_of_range(endless, epochs=2)
    pc.assert_no_out_of_range(endless, steps_per_epoch=469, epochs=2)


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    path = hdf5_patches.write(tmp_path_factory.mktemp("patches"))
    return lambda plan: hdf5_patches.reader(path, plan)


def test_08_offset_never_advances(patches):
    with failure("duplicate-samples", "only 128 different", "170 times"):
        pc.assert_epoch_coverage(patches(hdf5_patches.stuck_offset), size=21_760)


def test_08_batches_picked_with_replacement(patches):
    with failure("duplicate-samples", "21,760"):
        pc.assert_epoch_coverage(patches(hdf5_patches.random_slices), size=21_760)
    with failure("frozen-batches"):
        pc.assert_shuffle_differs_per_epoch(patches(hdf5_patches.random_slices))


def test_08_permuted_rows_fix_both(patches):
    pc.assert_epoch_coverage(patches(hdf5_patches.permuted_rows), size=21_760)
    pc.assert_shuffle_differs_per_epoch(patches(hdf5_patches.permuted_rows))


def test_08_model_rebuilt_for_each_batch(patches):
    pipeline = list(itertools.islice(patches(hdf5_patches.permuted_rows)(), 20))
    with failure("not-learning", "from 1.1", "to 1.1"):
        pc.assert_loss_decreases(hdf5_patches.training_step(rebuild_model=True), pipeline)
    pc.assert_loss_decreases(hdf5_patches.training_step(rebuild_model=False), pipeline)


def test_13_batches_are_transposed():
    spec = (pc.Spec((None, 784), "float32"), pc.Spec((None, 10), "float32"))
    with failure("bad-shape", "(784, 100)", "(None, 784)"):
        pc.assert_batch_spec(numpy_loops.flat_images(transposed=True), spec)
    pc.assert_batch_spec(numpy_loops.flat_images(transposed=False), spec)


def test_14_array_split_gives_other_sizes():
    with failure("bad-shape", "step 1 has 67", "64 samples"):
        pc.assert_batch_size(numpy_loops.split_batches(array_split=True), 64)
    pc.assert_batch_size(numpy_loops.split_batches(), 64)


def test_14_unseeded_permutation():
    with failure("irreproducible", "step 1"):
        pc.assert_reproducible(lambda: numpy_loops.split_batches(seed=None))
    pc.assert_reproducible(lambda: numpy_loops.split_batches(seed=0))
