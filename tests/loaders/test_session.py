import threading

import numpy as np
import pytest
import tensorflow as tf

import pipeline_checks as pc
from tests.support import failure

v1 = tf.compat.v1
X = np.random.default_rng(0).random((40, 3), np.float32)


@pytest.fixture
def session():
    """It also holds each test to leaving no thread behind."""
    before = set(threading.enumerate())
    with tf.Graph().as_default(), v1.Session() as session:
        yield session
        assert set(threading.enumerate()) <= before


def batches(seed=None):
    return v1.data.Dataset.from_tensor_slices(X).shuffle(40, seed).batch(8)


def queue(rows=X, epochs=1, change=tf.identity):
    (row,) = v1.train.slice_input_producer([rows], num_epochs=epochs, shuffle=False)
    return v1.train.batch([change(row)], 8, allow_smaller_final_batch=True)


def test_a_seeded_shuffle_starts_over_with_its_initializer(session, blamed):
    def pipeline(seed):
        iterator = v1.data.make_initializable_iterator(batches(seed))
        return pc.from_session(session, iterator.get_next(), initializer=iterator.initializer)

    assert blamed(pipeline(1)) == [("frozen-shuffle", None)]
    assert blamed(pipeline(None), source=X) == []


def test_a_one_shot_iterator_lasts_one_epoch(session):
    def pipeline():
        return pc.from_session(session, v1.data.make_one_shot_iterator(batches()).get_next())

    pc.assert_epoch_coverage(pipeline(), source=X)
    with failure("runs-out", "epoch 2, step 1"):
        pc.assert_no_out_of_range(pipeline(), epochs=2)


def test_an_iterator_that_is_not_initialised(session):
    batch = v1.data.make_initializable_iterator(batches()).get_next()
    with failure("pipeline-error", "initializer="):
        pc.assert_batch_count(pc.from_session(session, batch), 5)


def test_functions_as_fetches_and_initializer(session):
    iterator = v1.data.make_initializable_iterator(batches())
    batch = iterator.get_next()
    for start in (lambda: session.run(iterator.initializer), lambda s: s.run(iterator.initializer)):
        pipeline = pc.from_session(session, lambda s: s.run(batch), initializer=start)
        pc.assert_epoch_coverage(pipeline, source=X)


def test_queue_runners_are_started_and_stopped(session):
    batch = queue()
    session.run(v1.local_variables_initializer())
    session.graph.finalize()
    pc.assert_epoch_coverage(pc.from_session(session, batch), source=X)


def test_an_endless_queue_is_stopped_too(session):
    pipeline = pc.from_session(session, queue(epochs=None))
    pc.assert_epoch_coverage(pipeline, source=X, steps_per_epoch=5)
    with pytest.raises(ValueError, match="closed their queues"):
        pc.assert_batch_size(pipeline, 8, steps_per_epoch=5)


def test_two_pipelines_in_one_graph(session):
    train, test = queue(X[:24]), queue(X[24:])
    session.run(v1.local_variables_initializer())
    pc.assert_disjoint(pc.from_session(session, train), pc.from_session(session, test.name))


@pytest.mark.parametrize("variables", [0, 1], ids=["no other variable", "another variable"])
def test_uninitialised_local_variables(session, variables):
    """TensorFlow words its error in two ways."""
    batch = queue()
    session.run([v1.Variable(0).initializer for _ in range(variables)])
    with failure(
        "pipeline-error", "limit_epochs", "run tf.compat.v1.local_variables_initializer()"
    ):
        pc.assert_batch_count(pc.from_session(session, batch), 5)


def test_uninitialised_global_variables(session):
    batch = queue(epochs=None) * v1.Variable(2.0, name="scale")
    with failure("pipeline-error", "scale", "run tf.compat.v1.global_variables_initializer()"):
        pc.assert_batch_count(pc.from_session(session, batch), 5)


def test_the_true_cause_of_an_early_end(session):
    rows = X.copy()
    rows[20] = np.nan
    batch = queue(rows, None, lambda row: tf.debugging.check_numerics(row, "a bad row"))
    with failure("pipeline-error", "InvalidArgumentError", "a bad row"):
        pc.assert_no_out_of_range(pc.from_session(session, batch), steps_per_epoch=5)


def test_the_true_cause_comes_from_the_users_coordinator(session):
    batch, coordinator = queue(), tf.train.Coordinator()
    v1.train.start_queue_runners(session, coordinator)
    with failure("pipeline-error", "local_variables_initializer()"):
        pc.assert_batch_count(pc.from_session(session, batch, coordinator=coordinator), 5)
    with pytest.raises(tf.errors.OpError):
        coordinator.join()


def test_the_users_own_runners_keep_running(session):
    batch, coordinator = queue(epochs=None), tf.train.Coordinator()
    v1.train.start_queue_runners(session, coordinator)
    for _ in range(2):
        pc.assert_epoch_coverage(pc.from_session(session, batch), source=X, steps_per_epoch=5)
    coordinator.request_stop()
    coordinator.join()


def test_runners_that_nobody_starts(session):
    pipeline = pc.from_session(session, queue(epochs=None), start_queue_runners=False)
    with failure("stalls", "epoch 1, step 1", "start_queue_runners(session)"):
        pc.assert_batch_count(pipeline, 5, timeout=0.5)
    for thread in threading.enumerate():
        if thread.name.startswith("pipeline-checks"):
            thread.join(60)


def test_bad_calls(session):
    with pytest.raises(TypeError, match="pass a tf.compat.v1.Session"):
        pc.from_session(queue(), session)
    with pytest.raises(TypeError, match="pass a Coordinator"):
        pc.from_session(session, queue(), coordinator=True)
