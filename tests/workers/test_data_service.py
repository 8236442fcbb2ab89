import pytest

import pipeline_checks as pc
from tests.support import failure

pytestmark = pytest.mark.parametrize(
    ("check", "size"),
    [(pc.assert_epoch_coverage, 96), (pc.assert_healthy, 96), (pc.assert_healthy, None)],
)


@pytest.fixture(scope="module")
def served(run_ranks):
    return run_ranks("data_service.py", 1)[0]


def test_sharding_off_is_reported_as_duplicates(served, check, size):
    with failure("duplicate-samples", "192 samples", "ShardingPolicy.DYNAMIC") as caught:
        check(served["OFF"], size=size)
    assert [finding.stage for finding in caught.value.findings] == ["data_service"]


def test_dynamic_sharding_passes(served, check, size):
    check(served["DYNAMIC"], size=size)
