"""False alarms and misses under bursty load, ours and pytest-benchmark's.

Run with: TRIALS=10 pytest -s tests/benchmarks/test_verdicts.py. All 200 trials take half a day.
"""

import collections
import contextlib
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from pytest_benchmark.utils import parse_compare_fail

import pipeline_checks as pc

TRIALS = int(os.environ.get("TRIALS", 200))
WORK = 100

BURSTS = """
import os, random, sys, time
parent, chance = os.getppid(), random.Random(int(sys.argv[1]))
while os.getppid() == parent:
    end = time.perf_counter() + chance.expovariate(1 / 0.3)
    while time.perf_counter() < end:
        pass
    time.sleep(chance.expovariate(1 / 0.3))
"""


@pytest.fixture(autouse=True)
def no_table_for_each_trial(monkeypatch):
    monkeypatch.setattr("pipeline_checks.core.events.listeners", [])


@contextlib.contextmanager
def bursty_load():
    """One process for each core, busy half the time, in bursts of 0.3 s on average."""
    commands = [[sys.executable, "-c", BURSTS, str(seed)] for seed in range(os.cpu_count())]
    processes = [subprocess.Popen(command) for command in commands]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def python_pipeline(work, batches):
    x = np.random.default_rng(0).random((32, 256))

    def epoch():
        for number in range(batches):
            for _ in range(work // 5):
                batch = np.sort(x + number)
            yield batch

    return epoch


def tf_pipeline(work, batches):
    """With TensorFlow's default options, so its background threads compete with the load."""
    import tensorflow as tf

    def costly(row):
        return row + 0 * tf.reduce_sum(tf.math.lgamma(tf.tile(row, [work])))

    x = 1 + np.random.default_rng(0).random((4 * batches, 256), "float32")
    return tf.data.Dataset.from_tensor_slices(x).shuffle(len(x), seed=0).map(costly).batch(4)


class Rows:
    def __init__(self, work, size):
        self.work, self.x = work, np.random.default_rng(0).random((size, 1024))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        for _ in range(2 * self.work):
            row = np.sort(self.x[index])
        return row[:8]


def data_loader(work, batches):
    from torch.utils.data import DataLoader

    rows = Rows(work, 4 * batches)
    return DataLoader(rows, batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)


def read(pipeline):
    start = time.perf_counter()
    for _ in pipeline() if callable(pipeline) else pipeline:
        pass
    return time.perf_counter() - start


def sized(make, seconds):
    """The batches that take so long on the idle machine, and the work that adds a fifth to that."""
    batches = 16
    for _ in range(3):
        pipeline = make(WORK, batches)
        pace = min(read(pipeline) for _ in range(4 if batches < 100 else 1)) / batches
        batches = max(4, round(seconds / pace))
    short = min(batches, 64)
    pair = make(WORK, short), make(2 * WORK, short)
    single, double = np.median([[read(each) for each in pair] for _ in range(15)], axis=0)
    return batches, 5 * round(WORK * (1 + 0.2 / (double / single - 1)) / 5)


def their_verdict(old, new):
    """--benchmark-compare-fail=mean:10%: its own rule and defaults, one side after the other."""

    def mean(pipeline):
        rounds = []
        while len(rounds) < 5 or sum(rounds) < 1:
            rounds.append(read(pipeline))
        return {"mean": np.mean(rounds)}

    saved = mean(old)
    return bool(parse_compare_fail("mean:10%").fails(mean(new), saved))


def trials(name, old, new, number):
    verdicts, speedups, seconds, theirs = collections.Counter(), [], [], 0
    with bursty_load():
        for _ in range(number):
            start = time.perf_counter()
            found = pc.compare({"old": old, "new": new})["new"]
            seconds.append(time.perf_counter() - start)
            verdicts[found.verdict] += 1
            speedups.append(found.speedup)
            theirs += their_verdict(old, new)
    print(
        f"\n{name}: {dict(verdicts)}; mean:10% failed {theirs} of {number}; "
        f"time ratio {1 / np.median(speedups):.3f}; "
        f"a trial {np.median(seconds):.1f} s, at most {max(seconds):.1f} s"
    )
    return verdicts


every_pipeline = pytest.mark.parametrize("make", [python_pipeline, tf_pipeline, data_loader])
every_length = pytest.mark.parametrize("seconds", [0.03, 0.2, 5])


def number_of_trials(seconds):
    return TRIALS if seconds < 1 else max(TRIALS // 10, 1)


@every_pipeline
@every_length
def test_a_slowdown_of_20_percent(make, seconds):
    batches, work = sized(make, seconds)
    old, new, number = make(WORK, batches), make(work, batches), number_of_trials(seconds)
    verdicts = trials(f"{make.__name__}, {seconds} s, slower", old, new, number)
    assert verdicts["slower"] >= 0.95 * number


@every_pipeline
@every_length
def test_equal_variants(make, seconds):
    batches, _ = sized(make, seconds)
    old, new, number = make(WORK, batches), make(WORK, batches), number_of_trials(seconds)
    verdicts = trials(f"{make.__name__}, {seconds} s, equal", old, new, number)
    assert verdicts["slower"] + verdicts["faster"] <= number / 200
    assert verdicts["same"] >= number / 2
