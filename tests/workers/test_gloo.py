import pytest

import pipeline_checks as pc
from tests.support import failure


@pytest.fixture(scope="module")
def shards(run_ranks):
    return run_ranks("gloo.py", 2)[0]


def test_distributed_sampler_partitions_the_data(shards):
    pc.assert_shards_partition(shards["sampler"], size=96)
    pc.assert_healthy(shards=shards["sampler"])


def test_the_samplers_padding_must_be_allowed_only_in_the_assertion(shards):
    with failure("shard-overlap", "1 sample", "allow_repeated=1"):
        pc.assert_shards_partition(shards["padded"])
    pc.assert_shards_partition(shards["padded"], allow_repeated=1)
    pc.assert_healthy(shards=shards["padded"])


def test_a_seed_for_each_rank(shards):
    with failure("shard-overlap", "go to no rank", "the same seed") as caught:
        pc.assert_shards_partition(shards["seeded by rank"])
    assert caught.value.findings[0].stage == "DistributedSampler"


def test_every_rank_reads_everything(shards):
    with failure("shard-overlap", "ranks 0 and 1 share 96"):
        pc.assert_shards_partition(shards["no sampler"])


def test_uneven_ranks(shards):
    with failure("uneven-shards", "8 and 4 steps", "Rank 1 stops first"):
        pc.assert_shards_partition(shards["uneven"], size=96)
