"""Long passes, cold caches and workers: what the user's loop would get is what is timed."""

import itertools
import threading

import numpy as np
import pytest

import pipeline_checks as pc


def test_a_long_pass_is_timed_by_its_start_with_the_start_up_counted_once(clock):
    rows = {"rows": range(10_000), "batch_size": 10}
    variants = {
        "old": clock.pipeline(0.004, start=1, **rows),
        "new": clock.pipeline(0.005, start=1, **rows),
    }
    new = pc.compare(variants)["new"]
    assert new.round_samples < 100
    assert (new.samples, new.seconds) == (10_000, pytest.approx(6))
    assert (new.verdict, new.speedup) == ("slower", pytest.approx(5 / 6))


def test_a_pass_that_slows_down_towards_its_end_is_timed_whole(clock):
    costs = itertools.repeat(0.004)

    def slowing():
        nonlocal costs
        costs = itertools.chain([0.004] * 150, itertools.repeat(0.012))
        return clock.pipeline(lambda: next(costs), rows=range(1000))()

    new = pc.compare({"old": clock.pipeline(0.004, rows=range(1000)), "new": slowing})["new"]
    assert new.round_samples is None
    assert new.speedup == pytest.approx(2 / 3)


def cached(clock, cost):
    tf = pytest.importorskip("tensorflow")

    def decode(row):
        clock.spend(cost)
        return row

    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = (
        False  # the clock has no threads
    )
    options.autotune.enabled = False
    rows = tf.data.Dataset.range(8).map(lambda row: tf.numpy_function(decode, [row], tf.int64))
    return rows.cache().batch(4).with_options(options)


@pytest.mark.parametrize(("cost", "verdict"), [(0.001, "same"), (0.002, "slower")])
def test_the_first_pass_of_a_cached_pipeline_is_judged_too(clock, cost, verdict):
    variants = {"old": cached(clock, 0.001), "new": cached(clock, cost)}
    result = pc.compare(variants, step=lambda _: clock.spend(0.001))
    assert (result["new"].verdict, result["new"].first_pass.verdict) == ("same", verdict)
    if verdict == "same":
        result.assert_not_slower("new", strict=True)
    else:
        with pytest.raises(pc.PipelineAssertionError, match="first pass, which fills the cache"):
            result.assert_not_slower("new")


def test_a_py_datasets_workers_are_used():
    keras = pytest.importorskip("keras")

    class Batches(keras.utils.PyDataset):
        def __init__(self, **options):
            super().__init__(**options)
            self.on_main_thread = set()

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.on_main_thread.add(threading.current_thread() is threading.main_thread())
            return np.full((4, 2), index) + np.arange(4)[:, None] / 10, np.zeros(4)

    variants = {"one": Batches(), "four": Batches(workers=4)}
    pc.compare(variants, max_seconds=0.01)
    assert [each.on_main_thread for each in variants.values()] == [{True}, {False}]
