import numpy as np
import pytest
import tensorflow as tf

import pipeline_checks as pc
from tests.support import batches, codes, fails, permutation, table

X, Y = table(400)
IDS = np.arange(400)
IMAGES = np.random.default_rng(0).random((400, 8, 8), dtype="float32")


class TestSpec:
    SPEC = (pc.Spec((None, 6), "float32", (-6, 6)), pc.Spec((None,), np.int64, (0, 3)))

    def test_healthy(self):
        pc.assert_batch_spec(batches((X, Y)), self.SPEC)
        pc.assert_batch_spec(batches((X, Y)), ((20, 6), (20,)))
        dataset = tf.data.Dataset.from_tensor_slices({"x": X, "s": Y.astype(str)}).batch(32)
        pc.assert_batch_spec(dataset, dataset.element_spec)

    @pytest.mark.parametrize(
        ("arrays", "says"),
        [
            ((X[:, :5], Y), "batch[0] has shape (20, 5), not (None, 6)"),
            ((X.astype("float64"), Y), "is float64, not float32"),
            ((X, Y + (IDS == 65) * 9), "outside 0 to 3, at epoch 1, step 4"),
            ((X,), "batch[1] is missing"),
            ((X, Y, Y), "batch[2] is not in the spec"),
        ],
    )
    def test_broken(self, arrays, says):
        pipeline = batches(arrays, lambda _: IDS)
        assert says in fails("bad-shape", pc.assert_batch_spec, pipeline, self.SPEC).message

    def test_values_are_finite_unless_declared(self):
        data = [
            {"age": np.where(IDS == 30, np.nan, 1.0)[at : at + 20], "y": Y[:20]} for at in (0, 20)
        ]
        spec = {"age": (20,), "y": (20,)}
        found = fails("non-finite", pc.assert_batch_spec, data, spec)
        assert (found.step, "allow_nan=['age']" in found.fix) == (2, True)
        pc.assert_batch_spec(data, spec, allow_nan=["age"])
        data[0]["age"][0] = np.inf
        fails("non-finite", pc.assert_batch_spec, data, spec, allow_nan=True)


def test_aligned():
    pc.assert_aligned(batches((X, Y)), source=(X, Y))
    wrong = np.where(IDS == 7, Y + 1, Y)
    found = fails("misaligned", pc.assert_aligned, batches((X, wrong)), source=(X, Y))
    assert f"source row 7 has {Y[7] + 1} for {Y[7]}" in found.message
    fails("undecided", pc.assert_aligned, batches((X * 2, Y)), source=(X, Y))
    keyed = {"source": (X, Y, IDS), "key": lambda batch: batch[2]}
    pc.assert_aligned(batches((X * 2, Y, IDS)), **keyed)
    fails("misaligned", pc.assert_aligned, batches((X * 2, Y[::-1], IDS)), **keyed)


def test_disjoint():
    def part(rows):
        return batches((X[rows], Y[rows]))

    pc.assert_disjoint(part(IDS[:300]), part(IDS[300:]))
    found = fails("leakage", pc.assert_disjoint, part(IDS[:301]), part(IDS[300:]))
    assert found.message.startswith("1 of the 100")
    later = batches((X, Y), lambda epoch: IDS[: 300 + 5 * (epoch == 2)])
    assert "epoch 3" in fails("leakage", pc.assert_disjoint, later, part(IDS[300:])).message
    fails("leakage", pc.assert_disjoint, [IDS[:50]], [IDS[49:90]])
    fails("undecided", pc.assert_disjoint, part(IDS[:300]), batches((X.astype("float64"), Y)))


def test_rows_that_are_alike_by_chance_are_not_leakage():
    rng = np.random.default_rng(0)
    answers, y = rng.integers(0, 5, (1200, 6)), rng.integers(0, 2, 1200)
    train = batches((answers[:1000], y[:1000]))
    pc.assert_disjoint(train, batches((answers[1000:], y[1000:])))
    fails("leakage", pc.assert_disjoint, train, batches((answers[900:1100], y[900:1100])))
    blanked = IMAGES * (IDS % 150 > 0)[:, None, None]
    pc.assert_disjoint(batches((blanked[:250], Y[:250])), batches((blanked[250:], Y[250:])))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 255,
        lambda x: x * 2 - 1,
        lambda x: x + 1,
        lambda x: x[..., None],
        lambda x: (x * 255).astype("uint8"),
    ],
)
def test_same_preprocessing(change):
    train = batches((IMAGES[:300], Y[:300]))
    pc.assert_same_preprocessing(train, batches((IMAGES[300:], Y[300:])))
    fails("skew", pc.assert_same_preprocessing, train, batches((change(IMAGES[300:]), Y[300:])))


def test_one_column_that_is_not_scaled():
    raw = X[300:] * np.float32([1, 1, 30, 1, 1, 1])
    found = fails(
        "skew", pc.assert_same_preprocessing, batches((X[:300], Y[:300])), batches((raw, Y[300:]))
    )
    assert "batch[0][:, 2]" in found.message


TRANSFORMS = {
    "noise": lambda x, rng: x + rng.normal(0, 0.03, x.shape),
    "brightness": lambda x, rng: x * rng.uniform(0.5, 1.5),
    "flip": lambda x, rng: x[::-1] if rng.random() < 0.5 else x,
    "shift": lambda x, rng: np.roll(x, rng.integers(0, 8, 2), (0, 1)),
}


def augmented(transform, seed_of, ids=True):
    def epoch(epoch):
        order = permutation(400)(epoch)
        draws = (np.random.default_rng(seed_of(epoch, at, row)) for at, row in enumerate(order))
        x = np.stack([transform(IMAGES[row], rng) for row, rng in zip(order, draws)])
        return batches((x, Y[order], order)[: 2 + ids], lambda _: IDS)(0)

    return epoch


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_draws_differ_by_epoch_and_position(transform):
    pc.assert_augmentation_varies(augmented(transform, lambda epoch, at, row: (epoch, at)))
    for seed_of in (lambda epoch, at, row: row, lambda epoch, at, row: at):
        fails("frozen-augmentation", pc.assert_augmentation_varies, augmented(transform, seed_of))


def test_draws_differ_by_sample_and_worker():
    noise, varies = TRANSFORMS["noise"], pc.assert_augmentation_varies
    found = fails("frozen-augmentation", varies, augmented(noise, lambda epoch, at, row: epoch))
    assert "all the samples" in found.message
    two_workers = augmented(noise, lambda epoch, at, row: (epoch, at // 40, at % 20))
    assert "workers" in fails("frozen-augmentation", varies, two_workers).message


def test_noise_that_repeats_by_position_is_seen_without_ids():
    noise = TRANSFORMS["noise"]
    assert codes(augmented(noise, lambda e, at, row: at, ids=False)) == ["frozen-augmentation"]
    assert codes(augmented(noise, lambda e, at, row: (e, at), ids=False)) == []


def test_same_outputs():
    def double(batch):
        return {"x": batch[0] * 2}

    data = batches((X, Y), lambda _: IDS)
    pc.assert_same_outputs(double, lambda batch: {"x": tf.constant(batch[0]) * 2}, over=data)
    found = fails(
        "skew",
        pc.assert_same_outputs,
        double,
        lambda b: {"x": b[0] * 2 + (b[0] == X[50, 1])},
        over=data,
    )
    assert (found.step, "most at (10, 1)" in found.message) == (3, True)
    fails("skew", pc.assert_same_outputs, double, lambda batch: {"x": batch[0].T}, over=data)
    with pytest.raises(TypeError, match="returned nothing"):
        pc.assert_same_outputs(lambda _: None, lambda _: None, over=data)


def regression(rate, forget_after=None):
    weights, steps = np.zeros(6), [0]

    def step(batch):
        if forget_after and steps[0] % forget_after == 0:
            weights[:] = 0
        steps[0] += 1
        error = batch[0] @ weights - batch[0].sum(1)
        weights[:] -= rate * error @ batch[0] / len(error)
        return np.mean(error**2)

    return step


def test_loss_decreases():
    data = batches((X, Y))
    for rate in (0.02, 0.1, 0.5):
        pc.assert_loss_decreases(regression(rate), data)
    for step in (regression(0), regression(0.1, forget_after=1), regression(0.1, forget_after=20)):
        fails("not-learning", pc.assert_loss_decreases, step, data)
    fails("non-finite", pc.assert_loss_decreases, lambda _: float("nan"), data)
    fails("undecided", pc.assert_loss_decreases, regression(0.1), [(X, Y)])


def test_noise_is_not_learning():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        fails("not-learning", pc.assert_loss_decreases, lambda _, rng=rng: rng.gamma(4), [X] * 12)


def test_shards():
    def rank(rows):
        return batches((X[rows], Y[rows]))

    partition = pc.assert_shards_partition
    partition([rank(IDS[::2]), rank(IDS[1::2])], source=(X, Y))
    assert (
        "ranks 0 and 1 share 10"
        in fails("shard-overlap", partition, [rank(IDS[:200]), rank(IDS[190:390])]).message
    )
    fails("uneven-shards", partition, [rank(IDS[:100]), rank(IDS[100:])])
    found = fails(
        "missing-samples", partition, [rank(IDS[:180]), rank(IDS[180:360])], source=(X, Y)
    )
    assert "source rows 360 to 399" in found.message
