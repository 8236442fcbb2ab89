import numpy as np
import pytest
import tensorflow as tf

import pipeline_checks as pc
from tests.support import failure

DEVICES = ["/CPU:0", "/CPU:1"]
X = np.random.default_rng(0).random((97, 5), np.float32)
Y = np.arange(97) % 4


@pytest.fixture(scope="module")
def strategy():
    return tf.distribute.MirroredStrategy(DEVICES)


@pytest.fixture
def distribute(strategy):
    return strategy.experimental_distribute_dataset


def rows(size=97):
    return tf.data.Dataset.from_tensor_slices((X[:size], Y[:size]))


@pytest.mark.parametrize("size", [96, 97], ids=["whole batches", "last batch of 1"])
def test_replicas_count_as_one_batch(distribute, size):
    recording = pc.record(distribute(rows(size).shuffle(size, seed=0).batch(16)))
    pc.assert_epoch_coverage(recording)
    pc.assert_epoch_coverage(recording, source=(X[:size], Y[:size]))
    pc.assert_batch_size(recording, 16)
    pc.assert_batch_count(recording, -(-size // 16))
    pc.assert_batch_spec(recording, ((None, 5), (None,)))
    pc.assert_healthy(recording)


def test_a_last_batch_of_1_is_seen(distribute):
    with failure("bad-shape", "step 7 has 1"):
        pc.assert_batch_size(distribute(rows().batch(16)), 16, allow_partial_last=False)
    with failure("missing-samples", "96 of the 97", "drop_remainder=True"):
        pc.assert_epoch_coverage(distribute(rows().batch(16, drop_remainder=True)))


def test_the_guilty_stage_is_named(distribute):
    (finding,) = pc.audit(distribute(rows().shuffle(97, seed=0).cache().batch(16))).findings
    assert (finding.code, finding.stage) == ("frozen-shuffle", "cache()")
    assert finding.stages[-1] == "distribute"


def test_steps_follow_the_length_that_keras_is_told(distribute):
    dataset = distribute(rows(96).batch(16))
    pc.assert_no_out_of_range(dataset, steps_per_epoch=6, epochs=3)
    with failure("runs-out", "epoch 1, step 7"):
        pc.assert_no_out_of_range(dataset, steps_per_epoch=7)


def test_a_repeated_stream(distribute):
    dataset = distribute(rows(96).shuffle(96, seed=0).repeat().batch(16))
    pc.assert_healthy(dataset, steps_per_epoch=6)
    with failure("never-ends", "repeat()"):
        pc.assert_healthy(dataset)


def test_a_list_gives_each_replicas_device(distribute):
    dataset = distribute(rows().batch(16))
    pc.assert_on_device(dataset, DEVICES)
    pc.assert_on_device(dataset, "cpu")
    for wrong in ("/CPU:0", DEVICES[::-1], DEVICES[:1], ["gpu:0", "gpu:1"]):
        with failure("wrong-device", "is on cpu:0,cpu:1"):
            pc.assert_on_device(dataset, wrong)
    with failure("wrong-device"):
        pc.assert_on_device(rows().batch(16), DEVICES)


def test_an_input_function(strategy):
    def distributed(dataset):
        return strategy.distribute_datasets_from_function(lambda _: dataset.batch(8))

    pc.assert_healthy(distributed(rows().shuffle(97, seed=0)), source=(X, Y))
    with failure("frozen-shuffle", "cache()"):
        pc.assert_healthy(distributed(rows().shuffle(97, seed=0).cache()))


def test_per_replica_batches_from_a_hand_written_loop(strategy, distribute):
    dataset = distribute(rows().batch(16))
    with strategy.scope():
        pc.assert_epoch_coverage(lambda: (batch for batch in dataset), source=(X, Y))
    batches = list(dataset)
    with failure("duplicate-samples"):
        pc.assert_epoch_coverage([*batches, batches[-1]], source=(X, Y))


def test_ragged_and_string_replicas(distribute):
    words = [f"word {i}" for i in range(9)]
    tokens = [list(range(1, i + 2)) for i in range(9)]
    dataset = tf.data.Dataset.from_tensor_slices((words, tf.ragged.constant(tokens))).batch(4)
    plain, spread = (pc.record(each, epochs=1).epochs[0] for each in (dataset, distribute(dataset)))
    assert spread.ids.tolist() == plain.ids.tolist()


def test_a_distributed_iterator_cannot_be_saved(distribute):
    with failure("not-resumable", "cannot hold a distributed iterator"):
        pc.assert_resumable(lambda: distribute(rows().batch(16)))
