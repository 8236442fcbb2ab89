"""What `pc.watch()` adds to a training step of 10 ms: medians of ratios in alternating pairs."""

import contextlib
import time

import numpy as np
import pytest

import pipeline_checks as pc
from pipeline_checks.loaders.training import EPOCHS

STEP_SECONDS, BATCH, STEPS, PAIRS = 0.01, 32, 100, 3
SHAPES = {"rows of 100 numbers": (100,), "pictures of 32 x 32": (3, 32, 32)}


def step(take_gradient):
    """It keeps the processor busy, so that no work of the watcher can hide in it."""
    end = time.perf_counter() + STEP_SECONDS
    take_gradient()  # which is how the watcher knows training
    while time.perf_counter() < end:
        pass


def of_torch(x, y):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    weight = torch.ones((), requires_grad=True)
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True)
    return loader, lambda: (2 * weight).backward()


def of_tensorflow(x, y):
    import tensorflow as tf

    weight = tf.Variable(1.0)

    def take_gradient():
        with tf.GradientTape() as tape:
            loss = 2 * weight
        tape.gradient(loss, weight)

    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(BATCH), take_gradient


@pytest.mark.parametrize("data", SHAPES)
@pytest.mark.parametrize("make", [of_torch, of_tensorflow])
def test_watching_adds_at_most_5_percent(make, data):
    rng = np.random.default_rng(0)
    size = BATCH * STEPS
    x, y = rng.random((size, *SHAPES[data]), "float32"), rng.integers(0, 10, size)
    train_loader, take_gradient = make(x, y)

    def seconds(block):
        """Of the epochs that are recorded, and of a later one."""
        took = []
        with block() as watching:
            for _ in range(EPOCHS + 1):
                start = time.perf_counter()
                for _batch in train_loader:
                    step(take_gradient)
                took.append(time.perf_counter() - start)
        assert watching is None or "the loop read train_loader" in str(watching.report)
        return np.array([sum(took[:-1]), took[-1]])

    seconds(pc.watch)
    ratios = [seconds(pc.watch) / seconds(contextlib.nullcontext) for _ in range(PAIRS)]
    recorded, later = np.median(ratios, axis=0)
    print(f"\n{make.__name__}, {data}: {recorded:.3f} while recording, then {later:.3f}")
    assert max(recorded, later) <= 1.05
