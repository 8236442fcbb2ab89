"""Scenarios 1, 2 and 10. Timings are taken at a small scale, and no verdict is asserted."""

import numpy as np
import pandas as pd
import pytest

import pipeline_checks as pc
from fixtures.scenarios import frames, regression
from tests.support import failure

FEEDS = ["numpy", "feed_dict", "from_tensor_slices", "prefetch", "rebatch"]


@pytest.mark.cpu
@pytest.mark.gpu
@pytest.mark.parametrize("train", [False, True], ids=["input-only", "with-step"])
@pytest.mark.parametrize("batch", [50, 500])
def test_01_five_feeds_deliver_the_same_table(pipeline_benchmark, batch, train):
    pipelines, steps = regression.variants(500, batch, train=train)
    result = pipeline_benchmark.compare(
        pipelines, "from_tensor_slices", step=steps, max_seconds=0.2
    )
    counted = {name: (timing.samples, timing.batches) for name, timing in result.items()}
    assert counted == dict.fromkeys(FEEDS, (500, 500 // batch))
    assert all((timing.wait_share is not None) == train for timing in result.values())


@pytest.mark.parametrize("name", FEEDS)
def test_01_every_feed_trains_the_model(name):
    pipelines, steps = regression.variants(2000, 50, train=True)
    pc.assert_loss_decreases(steps[name], pipelines[name])


def test_02_from_tensors_gives_one_batch_instead_of_five():
    with failure("missing-samples", "1 batch, not 5", "from_tensor_slices"):
        pc.assert_batch_count(regression.pairs_of_ten(broken=True), 5)
    pc.assert_batch_count(regression.pairs_of_ten(broken=False), 5)


def test_02_compare_refuses_the_variant_that_does_less():
    def compare(other):
        variants = {"slices": regression.pairs_of_ten(broken=False), "other": other}
        return pc.compare(variants, baseline="slices", max_seconds=0.1)

    with failure("different-data", "delivers 1 sample", "delivers 10"):
        compare(regression.pairs_of_ten(broken=True))
    assert compare(regression.pairs_of_ten(broken=True).unbatch().rebatch(2))["other"].batches == 5


def test_10_dropped_reindex_leaves_the_frame_unshuffled(tmp_path):
    path = frames.write(tmp_path, 2000)
    source = frames.arrays(pd.read_csv(path))
    with failure("unshuffled", "all 2,000 samples"):
        pc.assert_healthy(frames.reindexed(path, broken=True), source=source)
    pc.assert_healthy(frames.reindexed(path, broken=False), source=source)


@pytest.mark.cpu
@pytest.mark.gpu
def test_10_fit_per_batch_against_one_fit(pipeline_benchmark, tmp_path):
    pipelines, steps = frames.fit_variants(frames.write(tmp_path, 96))
    result = pipeline_benchmark.compare(pipelines, "fit-per-batch", step=steps, max_seconds=0.5)
    assert [(timing.samples, timing.batches) for timing in result.values()] == [(96, 3), (96, 1)]


@pytest.mark.cpu
@pytest.mark.gpu
def test_10_first_batch_time_is_reported(pipeline_benchmark, tmp_path):
    variants = frames.start_up_variants(frames.write(tmp_path, 2000))
    result = pipeline_benchmark.compare(variants, "parse-each-epoch", max_seconds=0.2)
    assert [timing.samples for timing in result.values()] == [2000, 2000]
    assert all(0 < timing.first_batch_seconds < np.inf for timing in result.values())
