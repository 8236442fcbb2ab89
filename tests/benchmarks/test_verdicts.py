"""False alarms and misses under bursty load, ours and pytest-benchmark's.

Run with: pytest -s tests/benchmarks/test_verdicts.py
"""

import collections
import contextlib
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from pytest_benchmark.utils import parse_compare_fail

import pipeline_checks as pc

SLOWER_TRIALS = int(os.environ.get("TRIALS", 100))
EQUAL_TRIALS = 2 * SLOWER_TRIALS
MAX_SECONDS = 4.5  # the warm-up and the check of the data must fit into 5 s too
THEIR_SECONDS = 0.25
"""For each side of pytest-benchmark's comparison."""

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
    monkeypatch.setattr("pipeline_checks.events.listeners", [])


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


# Each does `made` units of work for the same data, so 60 takes a fifth longer than 50.
def python_pipeline(made):
    x = np.random.default_rng(0).random((64, 256))

    def batches():
        for left in range(made, 0, -1):
            batch = np.sort(x + left)
            if left <= 50:
                yield batch

    return batches


def tf_pipeline(made):
    """It runs on the reading thread alone. Making the iterator costs about ten batches."""
    import tensorflow as tf

    x = np.random.default_rng(0).random((4 * (made * 6 // 5 - 10), 256), "float32")
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    dataset = tf.data.Dataset.from_tensor_slices(x).batch(4).with_options(options)
    return lambda: list(dataset)[:50]


def tf_pipeline_with_threads(made):
    """Five or six passes a round, each of which starts TensorFlow's background threads."""
    import tensorflow as tf

    x = np.random.default_rng(0).random((16, 256), "float32")
    dataset = tf.data.Dataset.from_tensor_slices(x).batch(4).map(tf.sin)
    return lambda: [list(dataset) for _ in range(made // 10)][-1]


def read(pipeline):
    for _ in pipeline():
        pass


def their_verdict(old, new):
    """--benchmark-compare-fail=mean:10%: its own rule, on one side and then the other."""

    def mean(pipeline):
        rounds, start = 0, time.perf_counter()
        while rounds < 5 or time.perf_counter() - start < THEIR_SECONDS:
            read(pipeline)
            rounds += 1
        return {"mean": (time.perf_counter() - start) / rounds}

    saved = mean(old)
    return bool(parse_compare_fail("mean:10%").fails(mean(new), saved))


def trials(make, made, number):
    old, new = make(50), make(made)
    pc.compare({"old": old, "new": new}, max_seconds=0.1)  # imports are not part of a trial
    verdicts, speedups, seconds, theirs = collections.Counter(), [], [], 0
    for _ in range(number):
        start = time.perf_counter()
        found = pc.compare({"old": old, "new": new}, max_seconds=MAX_SECONDS)["new"]
        seconds.append(time.perf_counter() - start)
        verdicts[found.verdict] += 1
        speedups.append(found.speedup)
        theirs += their_verdict(old, new)
    print(
        f"\n{make.__name__}({made}): {dict(verdicts)}; mean:10% failed {theirs} of {number}; "
        f"time ratio {1 / np.median(speedups):.3f}; a round {found.seconds * 1e3:.0f} ms; "
        f"a trial {np.median(seconds):.1f} s, at most {max(seconds):.1f} s"
    )
    return SimpleNamespace(
        slower=verdicts["slower"], wrong=verdicts["same"] + verdicts["faster"], longest=max(seconds)
    )


@pytest.mark.parametrize("make", [python_pipeline, tf_pipeline])
def test_equal_variants(make):
    with bursty_load():
        assert trials(make, 50, EQUAL_TRIALS).slower <= EQUAL_TRIALS / 200


@pytest.mark.parametrize("make", [python_pipeline, tf_pipeline])
def test_a_slowdown_of_20_percent(make):
    with bursty_load():
        outcome = trials(make, 60, SLOWER_TRIALS)
    assert outcome.slower >= 0.95 * SLOWER_TRIALS
    assert outcome.longest <= 5


def test_long_noisy_rounds_find_less_but_are_not_wrong():
    with bursty_load():
        assert trials(tf_pipeline_with_threads, 60, SLOWER_TRIALS).wrong == 0
