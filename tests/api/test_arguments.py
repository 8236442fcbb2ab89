"""The audit's arguments for arrays, labels and checks of one's own, and its three outcomes."""

import functools

import numpy as np
import pytest

import pipeline_checks as pc
from tests.support import batches, codes, failure, table

X, Y = table(200)


@pytest.mark.framework
def test_arrays_are_split_and_batched_as_fit_does():
    import keras

    class Spy(keras.Model):
        def call(self, x):
            seen.append(np.asarray(x))
            return x[:, 0]

    seen, ours = [], []
    model = Spy()
    model.build((None, 6))
    model.compile(loss="mse", run_eagerly=True)
    model.train_step = model.test_step = lambda data: (model(data[0]), {"loss": 0.0})[1]
    model.fit(X, Y, batch_size=50, validation_split=0.33, verbose=0)
    options = {"batch_size": 50, "validation_split": 0.33, "epochs": 1}
    pc.audit((X, Y), checks=[lambda batch: ours.append(batch[0])], **options)
    assert [len(x) for x in ours[:5]] == [len(x) for x in seen[-5:]] == [50, 50, 34, 50, 16]
    assert np.array_equal(np.concatenate(ours[3:5]), np.concatenate(seen[-2:]))


@pytest.mark.parametrize("inputs", [X, {"a": X[:, :2], "b": X[:, 2:]}, [X[:, :2], X[:, 2:]]])
def test_healthy_arrays_leave_nothing_open(inputs):
    report = pc.audit((inputs, Y), validation_split=0.2)
    assert not (report.findings or report.warnings or report.unchecked)


def test_arrays_serve_as_validation():
    train = batches((X[:160], Y[:160]))
    assert codes(train, validation=(X[160:], Y[160:])) == []
    assert codes(train, validation=(X[150:], Y[150:])) == ["leakage"]


def test_a_tuple_of_like_batches_is_still_batches():
    pc.assert_batch_count((X[:100], X[100:]), 2)
    assert codes((X, X), validation_split=0.2) == []


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (TypeError, "is for arrays", {"pipeline": batches((X, Y)), "validation_split": 0.2}),
        (TypeError, "is for arrays", {"pipeline": batches((X, Y)), "batch_size": 8}),
        (TypeError, "two validation sets", {"validation_split": 0.2, "validation": (X, Y)}),
        (ValueError, "below 1", {"validation_split": 20}),
        (ValueError, "200 and 199 rows", {"pipeline": (X, Y[1:])}),
        (ValueError, "which the batch lacks", {"labels": "target"}),
        (TypeError, "key or position", {"labels": Y}),
        (TypeError, "takes a batch", {"checks": ["positive"]}),
        (TypeError, "holds no batches", {"pipeline": pc.record([X]), "checks": [len]}),
        (TypeError, "source is a Recording", {"source": pc.record([X])}),
    ],
)
def test_a_bad_argument_is_named(error, words, arguments):
    with pytest.raises(error, match=words):
        pc.audit(**{"pipeline": (X, Y), **arguments})


@pytest.mark.parametrize(
    ("labels", "found"), [(None, False), (0, True), ([-3], True), (False, False)]
)
def test_labels_say_which_leaf_must_be_mixed(labels, found):
    def by_class(epoch):
        order = np.random.default_rng(epoch).permutation(200)
        return order[np.argsort(Y[order], kind="stable")]

    pipeline = batches((Y, np.arange(200) % 2, X), by_class)
    assert ("batch[0]" in str(pc.audit(pipeline, labels=labels).findings)) == found


def small(batch, limit=2):
    assert batch[1].max() < limit, "a label is too large"


def test_a_failed_assert_becomes_a_finding_with_its_place():
    pipeline = batches((X, np.arange(200) // 60), lambda _: range(200))
    report = pc.audit(pipeline, checks=[small], ignore=["unshuffled"])
    (finding,) = report.findings
    assert (finding.code, finding.epoch, finding.step) == ("small", 1, 7)
    assert "12 of the 30 batches" in finding.message
    assert "a label is too large" in finding.message
    assert codes((X, Y), checks=[functools.partial(small, limit=4)]) == []


def test_a_check_may_return_false_and_may_be_ignored():
    def positive(batch):
        return (batch[0] > 0).all()

    with failure("positive", "returned False"):
        pc.assert_healthy((X, Y), checks=[positive])
    report = pc.audit((X, Y), checks=[positive], ignore=["positive"])
    assert (report.findings, [each.code for each in report.ignored]) == ([], ["positive"])
    assert "Ignored: positive." in str(report)


def test_an_error_in_a_check_is_not_blamed_on_the_pipeline():
    with pytest.raises(ZeroDivisionError):
        pc.audit((X, Y), checks=[lambda batch: 1 / 0])


RNG = np.random.default_rng(0)
TOKENS, SERIES = RNG.integers(5, 900, (64, 24)), RNG.normal(size=400).astype("float32")


def masked_tokens():
    masked = RNG.random(TOKENS.shape) < 0.15
    return [{"input_ids": np.where(masked, 4, TOKENS), "labels": np.where(masked, TOKENS, -100)}]


def random_windows():
    starts = RNG.integers(0, 370, (64, 1))
    return [(SERIES[starts + np.arange(24)], SERIES[starts[:, 0] + 24])]


def two_views():
    return [tuple(np.tile(X, 3) + RNG.normal(size=(200, 18)) for _ in range(2))]


@pytest.mark.parametrize("pipeline", [masked_tokens, random_windows, two_views])
def test_evaluation_that_is_random_on_purpose_is_a_warning(pipeline):
    report = pc.audit(pipeline, role="eval")
    assert (report.findings, [each.code for each in report.warnings]) == ([], ["unstable-eval"])
    pc.assert_healthy(pipeline, role="eval")
    with failure("unstable-eval", "(warning)"):
        pc.assert_healthy(pipeline, role="eval", strict=True)
    with failure("unstable-eval"):
        pc.assert_stable(pipeline)


def test_inherited_augmentation_is_a_finding():
    assert codes(lambda: [(X + RNG.normal(size=X.shape), Y)], role="eval") == ["unstable-eval"]


@pytest.mark.parametrize("hints", [{}, {"size": 200}, {"source": (X, Y)}, {"key": lambda b: b[2]}])
def test_no_hint_asks_for_what_was_passed(hints):
    def noisy(epoch):
        for x, y, rows in batches((X, Y, np.arange(200)))(epoch):
            yield (x + RNG.normal(size=x.shape), y, *([rows] if "key" in hints else []))

    needs = " ".join(each.needs for each in pc.audit(noisy, **hints).unchecked)
    assert needs
    assert not any(f"{name}=" in needs.replace("in place of source=", "") for name in hints)


def test_warnings_and_accepted_codes_are_shown_by_pytest_and_in_both_reports(pytester):
    pytester.makepyfile("""
        import numpy as np, pipeline_checks as pc

        def test_views():
            rng = np.random.default_rng(0)
            views = lambda: [(rng.normal(size=(20, 16)), rng.normal(size=(20, 16)))]
            pc.assert_healthy(views, role="eval", checks=[bool, callable], ignore=["callable"])
    """)
    result = pytester.runpytest("--pipeline-report=a.md", "--pipeline-report=a.html")
    result.assert_outcomes(passed=1)
    for text in (result.stdout.str(), *(path.read_text() for path in pytester.path.glob("a.*"))):
        assert "unstable-eval (warning)" in text
        assert "callable." in text
