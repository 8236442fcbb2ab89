import pytest

import pipeline_checks as pc
from tests.support import failure


@pytest.fixture(scope="module")
def shards(run_ranks):
    first, second = run_ranks("multi_worker.py", 2)
    return {name: [first[name], second[name]] for name in first}


@pytest.mark.parametrize(
    ("name", "size"), [("seeded", 96), ("last batch of 1", 97), ("function", 96)]
)
def test_healthy_workers_partition_the_data(shards, name, size):
    pc.assert_shards_partition(shards[name], size=size)
    pc.assert_healthy(shards=shards[name])
    with failure("missing-samples"):
        pc.assert_shards_partition(shards[name], size=size + 1)


@pytest.mark.parametrize(
    ("name", "stage", "phrase"),
    [
        ("unseeded", "shuffle(96)", "pass seed="),
        ("policy off", "distribute", "auto_shard_policy OFF"),
        ("function without shard", "distribute", "input_pipeline_id"),
    ],
)
def test_overlap_is_pinned_on_its_stage(shards, name, stage, phrase):
    with failure("shard-overlap", phrase) as caught:
        pc.assert_shards_partition(shards[name])
    assert caught.value.findings[0].stage == stage
    findings = pc.audit(shards=shards[name]).findings
    assert [(each.code, each.stage) for each in findings] == [("shard-overlap", stage)]


def test_the_samples_that_an_unseeded_shuffle_loses_are_counted(shards):
    with failure("shard-overlap", "go to no rank"):
        pc.assert_shards_partition(shards["unseeded"])
