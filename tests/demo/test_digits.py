"""The demo: audit a healthy and two broken pipelines with no hints, then time five variants."""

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
    train, validation = digits.augmented(digits.train(splits[0])), digits.validation(splits[1])
    report = pc.audit(train, validation=validation)
    assert not (report.findings or report.warnings or report.unchecked), str(report)
    show("The healthy pipeline, on 1,500 augmented PNG files of handwritten digits:", report)


def test_a_frozen_shuffle_is_diagnosed(splits, show):
    with pytest.raises(pc.PipelineAssertionError, match="frozen-shuffle") as failure:
        pc.assert_healthy(digits.augmented(digits.train_cached_too_late(splits[0])))
    assert failure.value.findings[0].stage == "cache()"
    show("The same with shuffle() and cache() swapped:", failure.exconly())


def test_leaked_files_are_named(splits, show):
    train = digits.augmented(digits.train(digits.with_copies(*splits, number=3)))
    with pytest.raises(pc.PipelineAssertionError, match="leakage: 3 of the 297") as failure:
        pc.assert_healthy(train, validation=digits.validation(splits[1]))
    assert "scan_0.png" in str(failure.value)
    show("The same with three validation files copied into the training folder:", failure.exconly())


@pytest.mark.cpu
@pytest.mark.gpu
def test_variants(splits, pipeline_benchmark):
    result = pipeline_benchmark.compare(digits.variants(splits[0]), baseline="png", max_seconds=20)
    assert [timing.samples for timing in result.values()] == [1500] * 5
