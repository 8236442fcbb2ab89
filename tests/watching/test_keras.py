"""`pc.watch()` around Keras' `fit`, with each kind of data, and around a loop over tf.data."""

import numpy as np
import pytest

import pipeline_checks as pc

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
X, Y = np.random.default_rng(0).normal(size=(200, 8)).astype("float32"), np.arange(200) % 2


@pytest.fixture(autouse=True)
def no_global_seed_is_left():
    yield
    tf.random.set_seed(None)
    keras.src.backend.common.global_state.set_global_attribute("global_random_seed", None)


def batches(rng, frozen):
    order = np.random.default_rng(1).permutation(200) if frozen else rng.permutation(200)
    return [(X[rows], Y[rows]) for rows in np.split(order, 10)]


def arrays(frozen):
    return {"x": X, "y": Y, "shuffle": not frozen}


def dataset(frozen):
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    rows = rows.shuffle(200).cache() if frozen else rows.cache().shuffle(200)
    return {
        "x": rows.map(lambda x, y: (x + tf.random.stateless_normal([8], [1, y]) / 9, y)).batch(20)
    }


def from_generator(frozen):
    rng, spec = np.random.default_rng(0), (tf.TensorSpec([20, 8]), tf.TensorSpec([20], "int64"))
    made = tf.data.Dataset.from_generator(lambda: batches(rng, frozen), output_signature=spec)
    return {"x": made, "validation_data": (X[:40] + 0.5, Y[:40])}


def generator(frozen):
    rng = np.random.default_rng(0)
    return {"x": (b for _ in range(99) for b in batches(rng, frozen)), "steps_per_epoch": 10}


def py_dataset(frozen):
    class Batches(keras.utils.PyDataset):
        rng = np.random.default_rng(0)
        held = batches(rng, frozen)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.held[index]

        def on_epoch_end(self):
            self.held = batches(self.rng, frozen)

    return {"x": Batches()}


def fitted(data, frozen):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dropout(0.1), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    given = data(frozen)
    # A second fit shows any state that auditing the first has changed. Keras reads ahead in a
    # generator, so where that one would start is a matter of chance, watched or not.
    for epochs in (3,) if data is generator else (3, 1):
        model.fit(**given, epochs=epochs, verbose=0)
    return model.get_weights()[0].tobytes(), np.random.random()


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (arrays, "unshuffled"),
        (dataset, "frozen-shuffle"),
        (from_generator, "frozen-shuffle"),
        (generator, "frozen-shuffle"),
        (py_dataset, "frozen-batches"),
    ],
)
def test_fit(data, fault):
    fit = keras.Model.fit
    with pc.watch() as healthy:
        watched = fitted(data, frozen=False)
    with pc.watch() as broken:
        fitted(data, frozen=True)
    print(healthy.report, broken.report)
    assert not healthy.report.findings and "undecided" not in str(healthy.report)
    assert [finding.code for finding in broken.report.findings] == [fault]
    assert watched == fitted(data, frozen=False) and keras.Model.fit is fit


@pytest.mark.parametrize("frozen", [False, True])
def test_a_loop_whose_step_was_compiled_before_the_block(frozen):
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.train_on_batch(X[:20], Y[:20])
    data = dataset(frozen)["x"]
    with pc.watch() as watching:
        for _ in range(2):
            for x, y in data:
                model.train_on_batch(x, y)
    assert [finding.code for finding in watching.report.findings] == ["frozen-shuffle"] * frozen
    assert "data for training" in str(watching.report)
