"""The demo: check a healthy and a broken tf.data pipeline, then time five variants."""

import pytest

import pipeline_checks as pc
from fixtures import digits


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    return digits.write(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def show(capsys):
    """Print past pytest's capture, since these tests pass."""

    def show(title, text):
        with capsys.disabled():
            print(f"\n\n{title}\n\n{text}\n")

    return show


def test_healthy_pipeline_passes(splits, show):
    train, validation = digits.train(splits[0]), digits.validation(splits[1])
    pc.assert_epoch_coverage(train, size=1500)
    pc.assert_shuffle_differs_per_epoch(train)
    pc.assert_no_out_of_range(train, steps_per_epoch=47, epochs=3)
    pc.assert_batch_count(train, 47)
    pc.assert_batch_size(train, 32)
    pc.assert_on_device(train, "cpu")
    report = pc.audit(train, validation=validation)
    assert not report.findings, str(report)
    show("The healthy pipeline, on 1,500 handwritten digits:", report)


def test_broken_pipeline_is_diagnosed(splits, show):
    with pytest.raises(pc.PipelineAssertionError, match="frozen-shuffle") as failure:
        pc.assert_healthy(digits.train_cached_too_late(splits[0]))
    assert failure.value.findings[0].stage == "cache()"
    show("The same with shuffle() and cache() swapped:", failure.exconly())


@pytest.mark.cpu
@pytest.mark.gpu
def test_variants(splits, pipeline_benchmark):
    result = pipeline_benchmark.compare(digits.variants(splits[0]), baseline="png", max_seconds=20)
    assert [timing.samples for timing in result.values()] == [1500] * 5
