import itertools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import pipeline_checks as pc
from tests.support import batches, fails, table

X, Y = table(40)
ROWS = tf.data.Dataset.from_tensor_slices((X, Y))


class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


KINDS = {
    "known": lambda: ROWS.batch(4),
    "unknown": lambda: ROWS.filter(lambda x, y: True).batch(4),
    "endless": lambda: ROWS.batch(4).repeat(),
    "pydataset": Rows,
}
GRID = [
    case
    for case in itertools.product(KINDS, [None, 2, 3, 4, 5, 10, 11, 12])
    if case != ("endless", None)
]


@pytest.fixture(scope="module")
def model():
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def steps_that_fit_takes(model, data, steps):
    done = [int(model.optimizer.iterations)]
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: done.append(int(model.optimizer.iterations))
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(data, epochs=5, steps_per_epoch=steps, callbacks=[note], verbose=0)
    return np.diff(done).tolist()


@pytest.mark.parametrize(("kind", "steps"), GRID)
def test_epochs_are_what_fit_consumes(model, kind, steps):
    real = steps_that_fit_takes(model, KINDS[kind](), steps)
    recording = pc.record(KINDS[kind](), epochs=5, steps_per_epoch=steps)
    assert [epoch.steps for epoch in recording.epochs] == real
    short = next((n for n, got in enumerate(real) if got < (steps or 1)), None)
    if short is None:
        pc.assert_no_out_of_range(KINDS[kind](), epochs=5, steps_per_epoch=steps)
        return
    found = fails(
        "runs-out", pc.assert_no_out_of_range, KINDS[kind](), epochs=5, steps_per_epoch=steps
    )
    assert (found.epoch, found.step) == (short + 1, real[short] + 1)
    advised = int(found.fix.rsplit("steps_per_epoch=")[-1].split()[0].rstrip(","))
    pc.assert_no_out_of_range(KINDS[kind](), epochs=5, steps_per_epoch=advised)


def test_loop_overrides_the_default():
    pc.assert_no_out_of_range(ROWS.batch(4), steps_per_epoch=4, epochs=5, loop="restart")
    data = list(batches((X, Y), size=4)(0))
    pc.assert_no_out_of_range(data, steps_per_epoch=4, epochs=5)
    for loop in ("stream", "keras"):
        found = fails(
            "runs-out", pc.assert_no_out_of_range, data, steps_per_epoch=4, epochs=5, loop=loop
        )
        assert (found.epoch, found.step) == (3, 3)


def test_batches_are_counted_whatever_len_claims():
    class Boastful(list):
        def __len__(self):
            return 12

    data = Boastful(batches((X, Y), size=4)(0))
    pc.assert_batch_count(data, 10)
    assert "len() says 12" in fails("missing-samples", pc.assert_batch_count, data, 12).message
    fails("extra-samples", pc.assert_batch_count, data, 9)


def test_batch_size():
    pc.assert_batch_size(ROWS.batch(16), 16)
    pc.assert_batch_size(ROWS.batch(16).repeat(), 16, steps_per_epoch=10)
    assert (
        fails("bad-shape", pc.assert_batch_size, ROWS.batch(16), 16, allow_partial_last=False).step
        == 3
    )
    fails("bad-shape", pc.assert_batch_size, ROWS.batch(16), 32)
    fails("bad-shape", pc.assert_batch_size, ROWS.batch(16), 8)
    assert fails("bad-shape", pc.assert_batch_size, [X[:8], X[:5], X[:8]], 8).step == 2


def on_second_cpu():
    return ROWS.batch(4).apply(tf.data.experimental.prefetch_to_device("/CPU:1"))


def test_placement():
    for name in ("/CPU:1", "cpu:1", "cpu", "/job:localhost/replica:0/task:0/device:CPU:1"):
        pc.assert_on_device(on_second_cpu(), name)
    pc.assert_on_device(on_second_cpu().prefetch(1), "cpu:1")
    pc.assert_on_device(batches((X, Y)), "cpu")
    fails("wrong-device", pc.assert_on_device, on_second_cpu(), "cpu:0")
    fails("wrong-device", pc.assert_on_device, batches((X, Y)), "cuda:0")


@pytest.mark.parametrize(
    ("stage", "add"),
    [("map(lambda)", lambda d: d.map(lambda x, y: (x, y))), ("take(5)", lambda d: d.take(5))],
)
def test_a_stage_after_prefetch_to_device(stage, add):
    found = fails("wrong-device", pc.assert_on_device, add(on_second_cpu()), "/CPU:1")
    assert found.stage == stage
    assert "batch[0] is on cpu:0" in found.message


def test_the_silent_fall_back_from_a_missing_gpu():
    missing = f"/GPU:{len(tf.config.list_logical_devices('GPU'))}"
    dataset = ROWS.batch(4).apply(tf.data.experimental.prefetch_to_device(missing))
    found = fails("wrong-device", pc.assert_on_device, dataset, missing)
    assert "falls back" in found.cause
