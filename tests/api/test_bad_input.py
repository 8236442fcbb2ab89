import itertools
import traceback

import numpy as np
import pytest

import pipeline_checks as pc
from tests.support import batches, fails, table

X, Y = table()
ASSERTIONS = {
    "coverage": lambda p, **k: pc.assert_epoch_coverage(p, size=200, **k),
    "shuffle": pc.assert_shuffle_differs_per_epoch,
    "range": pc.assert_no_out_of_range,
    "count": lambda p, **k: pc.assert_batch_count(p, 10, **k),
    "size": lambda p, **k: pc.assert_batch_size(p, 20, **k),
    "device": lambda p, **k: pc.assert_on_device(p, "cpu", **k),
    "spec": lambda p, **k: pc.assert_batch_spec(p, (None, None), **k),
    "mixed": pc.assert_well_shuffled,
    "aligned": lambda p, **k: pc.assert_aligned(p, source=(X, Y), **k),
    "stable": pc.assert_stable,
    "varies": pc.assert_augmentation_varies,
    "disjoint": lambda p, **k: pc.assert_disjoint(p, batches(table(seed=1)), **k),
    "alike": lambda p, **k: pc.assert_same_preprocessing(batches(table(seed=1)), p, **k),
    "again": lambda p, **k: pc.assert_reproducible(lambda: p, **k),
    "shards": lambda p, **k: pc.assert_shards_partition([p, p], **k),
    "outputs": lambda p, **k: pc.assert_same_outputs(len, len, over=p, **k),
    "loss": lambda p, **k: pc.assert_loss_decreases(len, p, **k),
    "healthy": pc.assert_healthy,
    "record": pc.record,
}
every_assertion = pytest.mark.parametrize("check", ASSERTIONS.values(), ids=ASSERTIONS)


def for_ever():
    while True:
        yield X[:20], Y[:20]


def breaks():
    yield from itertools.islice(for_ever(), 3)
    raise KeyError("no such file")


@pytest.mark.framework
@every_assertion
def test_empty_spent_and_endless(check):
    import tensorflow as tf

    fails("empty", check, [])
    fails("empty", check, tf.data.Dataset.from_tensor_slices((X, Y)).batch(20).take(0))
    spent = batches((X, Y))(0)
    list(spent)
    assert "used up" in fails("empty", check, spent).message
    fails("never-ends", check, for_ever())
    fails("never-ends", check, tf.data.Dataset.from_tensor_slices((X, Y)).batch(20).repeat())


@every_assertion
def test_an_error_is_chained_without_our_frames(check):
    with pytest.raises(
        pc.PipelineAssertionError, match="epoch 1, step 4 raised KeyError"
    ) as caught:
        check(breaks)
    cause = caught.value.__cause__
    assert [frame.name for frame in traceback.extract_tb(cause.__traceback__)] == ["breaks"]


@every_assertion
@pytest.mark.parametrize("thing", [3, "data.csv", {"x": X}, X, object()], ids=type)
def test_what_is_no_pipeline(check, thing):
    with pytest.raises(TypeError, match="is not a pipeline; pass"):
        check(thing)


@every_assertion
@pytest.mark.parametrize(
    "option",
    [
        {"epochs": -1},
        {"epochs": 2.5},
        {"steps_per_epoch": 0},
        {"timeout": 0},
        {"loop": "fit"},
        {"key": "id"},
    ],
    ids=str,
)
def test_bad_options(check, option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} is .*; pass"):
        check(batches((X, Y)), **option)


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda p: pc.assert_batch_count(p, -1), "n is -1"),
        (lambda p: pc.assert_batch_size(p, True), "n is True"),
        (lambda p: pc.assert_epoch_coverage(p, size=-5), "size is -5"),
        (lambda p: pc.assert_epoch_coverage(p), "pass size= or source="),
        (lambda p: pc.assert_epoch_coverage(p, source=(X, Y[:5])), "200 and 5 rows"),
        (lambda p: pc.assert_epoch_coverage(p, source=7), "pass the raw arrays"),
        (
            lambda p: pc.assert_epoch_coverage(p, size=200, key=lambda b: b[1][:3]),
            "3 ids for a batch of 20",
        ),
        (lambda p: pc.assert_epoch_coverage(p, size=200, key=lambda b: 1), "a single int"),
        (lambda p: pc.assert_epoch_coverage(p, size=200, step=3), "argument 'step'"),
        (lambda p: pc.assert_on_device(p, "moon"), "pass a name such as"),
        (lambda p: pc.assert_stable(p, epochs=1), "pass epochs=2"),
        (lambda p: pc.assert_batch_spec(p, "images"), "pass a nest"),
        (lambda p: pc.assert_healthy(p, ignore=["leak"]), "pass one of"),
        (lambda p: pc.audit(p, role="test"), "pass one of"),
        (lambda p: pc.audit(), "pass a pipeline"),
        (lambda p: pc.audit(shards=[p]), "two or more"),
        (lambda p: pc.record(lambda a, b: p), "only the epoch's number"),
        (lambda p: pc.record(range(5), batched=True), "pass batched=False"),
    ],
)
def test_bad_calls(call, says):
    with pytest.raises((TypeError, ValueError), match=says):
        call(batches((X, Y)))


def test_a_batch_that_contains_itself_or_is_too_deep():
    loop, deep = {"x": X}, X
    loop["more"] = [loop, loop]
    for _ in range(40):
        deep = (deep,)
    for pipeline in ([loop], [deep], [{"x": X, "more": X}, loop], [(Y[:8], [loop["more"]] * 8)]):
        with pytest.raises(ValueError, match="contains itself or is nested more than 32"):
            pc.record(pipeline)


def test_endless_is_also_seen_without_proof():
    def cycle():
        return (batch for epoch in itertools.count() for batch in batches((X, Y))(epoch))

    assert (
        "times what it should"
        in fails("never-ends", pc.assert_epoch_coverage, cycle, size=200).message
    )
    assert "the same 200 samples" in fails("never-ends", pc.assert_healthy, cycle).message


@pytest.mark.framework
def test_a_long_finite_pipeline_is_not_called_endless():
    import tensorflow as tf

    def answers():
        rng = np.random.default_rng(0)
        return (rng.integers(0, 2, (8, 3)) for _ in range(3000))

    assert pc.record(answers, epochs=1).epochs[0].steps == 3000
    assert np.array_equal(
        pc.record(tf.data.Dataset.range(4).batch(2).repeat(900)).epochs[0].sizes, [2] * 1800
    )
