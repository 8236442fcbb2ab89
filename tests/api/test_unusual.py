"""Pipelines that look like faults and are not, and faults that hide behind augmentation."""

import numpy as np
import pytest
import tensorflow as tf
from torch.utils.data import DataLoader

import pipeline_checks as pc
from tests.support import batches, codes, fails, permutation, table

N = 600
X, Y = table(N)
ROWS = np.arange(N)
IMAGES = np.random.default_rng(0).random((N, 8, 8, 3), dtype="float32")
TOKENS = np.random.default_rng(1).integers(5, 5000, (N, 24))


def made(make):
    def epoch(epoch):
        rng = np.random.default_rng(epoch)
        return (make(rows, rng) for rows in np.split(rng.permutation(N), 20))

    return epoch


def rotation_prediction(rows, rng):
    turns = rng.integers(0, 4, len(rows))
    return np.stack([np.rot90(IMAGES[row], k) for row, k in zip(rows, turns)]), turns


def diffusion(rows, rng):
    return {"x": IMAGES[rows], "t": rng.integers(0, 1000, 30), "noise": rng.random((30, 8, 8, 3))}


def masked_tokens(rows, rng):
    hidden = rng.random((len(rows), 24)) < 0.15
    return {
        "ids": np.where(hidden, 4, TOKENS[rows]),
        "labels": np.where(hidden, TOKENS[rows], -100),
    }


def graphs(rows, _):
    nodes = 3 + rows % 5
    x = np.concatenate([IMAGES[row, :n, 0] for row, n in zip(rows, nodes)])
    return {"x": x, "graph": np.repeat(np.arange(len(rows)), nodes), "y": Y[rows]}


def one_task_per_batch(rows, rng):
    return {"x": X[rows], "y": Y[rows], "task": np.full(len(rows), rng.integers(3))}


class PlainObject:
    def __init__(self, rows, _):
        self.x, self.y = X[rows], Y[rows]


@pytest.mark.parametrize(
    "make", [rotation_prediction, diffusion, masked_tokens, graphs, one_task_per_batch, PlainObject]
)
def test_healthy(make):
    assert codes(made(make), size=N) == []


def flipped(order):
    def epoch(epoch):
        flips = np.random.default_rng(epoch + 50).random((N, 1, 1, 1)) < 0.5
        return batches((np.where(flips, IMAGES, IMAGES[:, ::-1]), Y), order)(epoch)

    return epoch


def test_flips_do_not_hide_a_frozen_order():
    differs, slices = pc.assert_shuffle_differs_per_epoch, ROWS.reshape(30, 20)
    differs(flipped(None))
    fails("frozen-shuffle", differs, flipped(lambda _: permutation(N)(0)))
    fails("frozen-batches", differs, flipped(lambda epoch: slices[permutation(30)(epoch)].ravel()))
    noisy = tf.data.Dataset.from_tensor_slices((X, Y)).map(
        lambda x, y: (x + tf.random.normal([6]), y)
    )
    fails("unshuffled", differs, noisy.batch(20))


def test_faults_that_need_no_hint():
    assert codes(batches((X, Y), lambda e: permutation(N)(e)[: N - 200 * e])) == ["missing-samples"]
    wrapping = batches((X, Y), lambda _: np.arange(608) % N, size=32)
    assert codes(wrapping, role="eval") == ["duplicate-samples"]

    def apart(epoch):
        return batches((X[permutation(N)(epoch)], Y), lambda _: ROWS)(0)

    assert codes(apart) == ["misaligned"]


def test_only_the_augmented_data_is_normalised():
    train = made(
        lambda rows, rng: (
            (IMAGES[rows] + rng.random((30, 8, 8, 3), "float32") / 9 - 0.5) / 0.22,
            Y[rows],
        )
    )
    assert codes(train, validation=batches((IMAGES[:100], Y[:100]), lambda _: range(100))) == [
        "skew"
    ]


def test_validation_may_be_shuffled_but_not_changed():
    train, held_out = batches((X[:500], Y[:500])), (X[500:], Y[500:])
    assert codes(train, validation=batches(held_out)) == []
    assert codes(train, validation=batches(held_out, lambda e: permutation(100)(e)[:60])) == [
        "unstable-eval"
    ]


def test_stored_data_that_is_scaled_in_place_or_erased():
    stored = X.copy()

    def scaling(epoch):
        stored[:] /= 3
        return batches((stored, Y))(epoch)

    assert codes(scaling) == ["skew"]
    assert codes(batches((np.zeros_like(X), Y))) == ["collapsed-sampler"]


def test_a_source_of_ragged_rows():
    rows = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, 3], [4], [5, 6, 7]]))
    fails("missing-samples", pc.assert_epoch_coverage, rows.batch(3, drop_remainder=True))


def test_the_pipelines_own_source_tells_twins_from_repeats():
    once_twice = tf.data.Dataset.range(N).map(lambda i: tf.gather(X, tf.maximum(i, 1))).batch(20)
    fails("duplicate-samples", pc.assert_epoch_coverage, once_twice, size=N)
    pc.assert_epoch_coverage(DataLoader([(X[i // 2], Y[i // 2]) for i in ROWS], 32, True), size=N)
