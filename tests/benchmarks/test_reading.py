"""What a check costs beside reading the data: medians of ratios within interleaved rounds."""

import collections
import contextlib
import io
import statistics
import time

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
import xxhash

import pipeline_checks as pc

ROUNDS = range(5, 16)
SECONDS = 90
"""After the least rounds, more are taken for so long."""
# shape, dtype, batch size, and the targets for coverage and for the audit
DATA = [
    ((100_000, 10), "float32", 8, 0.4, 1.5),
    ((100_000, 10), "float32", 50, 1.0, 1.5),
    ((60_000, 28, 28), "uint8", 128, 1.1, 1.5),
    ((1_000, 200, 870), "float32", 10, 1.5, 2.5),
]


def bare(dataset):
    for _ in dataset:
        pass


def hashing(dataset):
    """The least that any check of coverage must do."""
    for x, _ in dataset:
        for row in np.asarray(memoryview(x)):
            xxhash.xxh3_64_intdigest(row)


def counter(dataset):
    seen = collections.Counter()
    for x, y in dataset:
        seen.update((row.tobytes(), label) for row, label in zip(x.numpy(), y.numpy().tolist()))


def tfds_benchmark(dataset):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        tfds.benchmark(dataset)


@pytest.mark.parametrize(("shape", "dtype", "size", "coverage", "audit"), DATA)
def test_cost_of_reading(shape, dtype, size, coverage, audit):
    rng = np.random.default_rng(0)
    arrays = (rng.random(shape, "float32") * 255).astype(dtype), rng.integers(0, 10, shape[0])
    dataset = tf.data.Dataset.from_tensor_slices(arrays).shuffle(shape[0], seed=0).batch(size)
    runs = {
        "bare": (1, bare),
        "coverage": (1, lambda d: pc.assert_epoch_coverage(d, size=shape[0], epochs=1)),
        "audit": (3, pc.assert_healthy),
        "xxh3 alone": (1, hashing),
        "Counter": (1, counter),
        "tfds.benchmark": (1, tfds_benchmark),
    }
    seconds = collections.defaultdict(list)
    end = time.perf_counter() + SECONDS
    for number in range(ROUNDS[-1] + 1):  # the first is a warm-up
        if number > ROUNDS[0] and time.perf_counter() > end:
            break
        for name in rng.permutation(list(runs)):
            epochs, run = runs[name]
            start = time.perf_counter()
            run(dataset)
            seconds[name].append((time.perf_counter() - start) / epochs)
    ratios = {n: np.median(np.divide(seconds[n], seconds["bare"])[1:]) for n in list(runs)[1:]}
    print(
        f"\n{shape} {dtype}, batch {size}: bare {statistics.median(seconds['bare']):.2f} s; "
        + ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    )
    assert ratios["audit"] <= audit
    assert ratios["coverage"] <= coverage
