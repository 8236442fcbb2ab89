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
WORK = 100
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


def python_pipeline(work):
    x = np.random.default_rng(0).random((32, 256))

    def batches():
        for left in range(work, 0, -1):
            batch = np.sort(x + left)
            if left <= WORK:
                yield batch

    return batches


def tf_pipeline(work, samples=32):
    """With TensorFlow's default options, so its background threads compete with the load."""
    import tensorflow as tf

    def costly(row):
        return row + 0 * tf.reduce_sum(tf.math.lgamma(tf.tile(row, [work])))

    x = 1 + np.random.default_rng(0).random((samples, 256), "float32")
    return tf.data.Dataset.from_tensor_slices(x).shuffle(samples, seed=0).map(costly).batch(8)


def long_tf_pipeline(work):
    return tf_pipeline(work, samples=320)


def work_for_a_fifth_more_time(make):
    """A pass also has fixed costs, so this is measured."""
    doubled = pc.compare({"a": make(WORK), "b": make(2 * WORK)}, max_seconds=10)
    doubled._refine(lambda _: False)  # use all the time
    return round(WORK * (1 + 0.2 / (1 / doubled["b"].speedup - 1)))


def read(pipeline):
    for _ in pipeline() if callable(pipeline) else pipeline:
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


def trials(make, work, number):
    old, new = make(WORK), make(work)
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
        f"\n{make.__name__}({work}): {dict(verdicts)}; mean:10% failed {theirs} of {number}; "
        f"time ratio {1 / np.median(speedups):.3f}; a round {found.seconds * 1e3:.0f} ms; "
        f"a trial {np.median(seconds):.1f} s, at most {max(seconds):.1f} s"
    )
    return SimpleNamespace(
        slower=verdicts["slower"], wrong=verdicts["same"] + verdicts["faster"], longest=max(seconds)
    )


@pytest.mark.parametrize("make", [python_pipeline, tf_pipeline])
def test_equal_variants(make):
    with bursty_load():
        assert trials(make, WORK, EQUAL_TRIALS).slower <= EQUAL_TRIALS / 200


@pytest.mark.parametrize("make", [python_pipeline, tf_pipeline])
def test_a_slowdown_of_20_percent(make):
    with bursty_load():
        outcome = trials(make, work_for_a_fifth_more_time(make), SLOWER_TRIALS)
    assert outcome.slower >= 0.95 * SLOWER_TRIALS
    assert outcome.longest <= 5


def test_long_noisy_rounds_find_less_but_are_not_wrong():
    with bursty_load():
        work = work_for_a_fifth_more_time(long_tf_pipeline)
        assert trials(long_tf_pipeline, work, SLOWER_TRIALS // 4).wrong == 0
