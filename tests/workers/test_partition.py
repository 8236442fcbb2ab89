"""What the ranks' recordings add up to, without any engine."""

import numpy as np
import pytest

import pipeline_checks as pc
from tests.support import failure

X = np.random.default_rng(0).random((101, 5))
HINTS = pytest.mark.parametrize("hint", [{"size": 101}, {"source": X}], ids=["size", "source"])


def ranks(*indices, rows=X):
    return [np.array_split(rows[list(each)], 5) for each in indices]


@HINTS
def test_padding_can_be_allowed(hint):
    pc.assert_shards_partition(ranks(range(51), range(50, 101)), allow_repeated=1, **hint)


@HINTS
def test_allowed_padding_hides_no_missing_sample(hint):
    shards = ranks(range(50), range(49, 99))
    with failure("missing-samples", "2 of the 101 samples", "allow_dropped=2"):
        pc.assert_shards_partition(shards, allow_repeated=1, **hint)
    pc.assert_shards_partition(shards, allow_repeated=1, allow_dropped=2, **hint)


@HINTS
def test_allowed_padding_hides_no_repeats_within_a_rank(hint):
    shards = ranks([*range(26), *range(25)], range(50, 101))
    with failure("duplicate-samples"):
        pc.assert_shards_partition(shards, allow_repeated=1, **hint)


@HINTS
def test_allowed_padding_hides_no_fault_of_a_later_epoch(hint):
    first, second, short = ranks(range(51), range(50, 101), range(50, 95))
    with failure("missing-samples", "epoch 2"):
        shards = [first, lambda epoch: short if epoch else second]
        pc.assert_shards_partition(shards, allow_repeated=1, **hint)


def test_identical_rows_of_the_source_may_fall_to_different_ranks():
    twins = np.concatenate([X[:90], X[:10]])
    pc.assert_shards_partition(ranks(range(50), range(50, 100), rows=twins), source=twins)


def test_ranks_that_pad_differently_are_not_passed():
    def padded(value, size):
        rows = [np.arange(i, 2 * i + 3) + 100 for i in range(24)]
        return pc.record(
            [
                np.stack(
                    [np.pad(r, (0, start + size + 4 - len(r)), constant_values=value) for r in part]
                )
                for start in range(0, 24, size)
                for part in [rows[start : start + size]]
            ]
        )

    with failure("shard-overlap", "share 24"):
        pc.assert_shards_partition([padded(-1, 6), padded(-1, 8)])
    with failure("undecided", "key="):
        pc.assert_shards_partition([padded(-1, 6), padded(-2, 6)])


def test_unlike_ranks_are_refused():
    with pytest.raises(ValueError, match="pass like pipelines"):
        pc.assert_shards_partition([[{"a": X}], [{"b": X}]])
