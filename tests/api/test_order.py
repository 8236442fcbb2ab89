import numpy as np
import pytest

import pipeline_checks as pc
from tests.support import batches, codes, fails, permutation, table

X, Y = table()
differs = pc.assert_shuffle_differs_per_epoch


@pytest.mark.framework
def test_the_failure_has_the_documented_form():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(np.arange(6000)).shuffle(6000).cache().batch(128)
    with pytest.raises(pc.PipelineAssertionError) as caught:
        differs(dataset)
    assert str(caught.value) == (
        "frozen-shuffle: epochs 1, 2 and 3 deliver all 6,000 samples in the same order.\n"
        "\n"
        "    from_tensor_slices > shuffle(6000) > cache() > batch(128)\n"
        "                                         ^^^^^^^\n"
        "  cache() stores the first epoch's order and replays it.\n"
        "  Fix: call cache() before shuffle().\n"
        f"  At: {caught.value.findings[0].location}"
    )
    assert [entry.path.name for entry in caught.traceback] == ["test_order.py"]


@pytest.mark.framework
def test_order_faults_are_told_apart():
    import tensorflow as tf

    differs(batches((X, Y)))
    fails("frozen-shuffle", differs, batches((X, Y), lambda _: permutation(200)(0)))
    fails("unshuffled", differs, tf.data.Dataset.from_tensor_slices((X, Y)).batch(20))
    slices = np.arange(200).reshape(10, 20)
    moved = batches((X, Y), lambda epoch: slices[permutation(10)(epoch)].ravel())
    fails("frozen-batches", differs, moved)
    within = batches((X, Y), lambda epoch: slices[:, permutation(20)(epoch)].ravel())
    fails("frozen-batches", differs, within)


def test_an_order_that_freezes_from_the_second_epoch():
    late = batches((X, Y), lambda epoch: permutation(200)(min(epoch, 1)))
    assert "epochs 2 and 3" in fails("frozen-shuffle", differs, late).message


@pytest.mark.framework
def test_a_frozen_stream_whose_epochs_do_not_fit_its_passes():
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    frozen = rows.shuffle(200, seed=0, reshuffle_each_iteration=False).repeat().batch(32)
    fails("frozen-shuffle", differs, frozen, steps_per_epoch=7)
    differs(rows.shuffle(200, seed=0).repeat().batch(32), steps_per_epoch=7)


@pytest.mark.parametrize(("n", "size"), [(2, 1), (3, 2), (4, 2), (4, 4), (5, 2)])
def test_tiny_data_neither_flakes_nor_slips_through(n, size):
    arrays = (X[:n], Y[:n])
    for seed in range(24):
        rng = np.random.default_rng(seed)
        healthy = batches(arrays, lambda _, rng=rng: rng.permutation(n), size)
        differs(healthy)
        fails("unstable-eval", pc.assert_stable, healthy)
        if seed < 6:
            pc.assert_well_shuffled(healthy)
            assert codes(healthy, size=n) == []
    fails("frozen-shuffle", differs, batches(arrays, lambda _: np.arange(n)[::-1], size))


def test_a_short_recording_of_tiny_data_is_undecided():
    recording = pc.record(batches((X[:3], Y[:3]), lambda _: [2, 0, 1], 2), epochs=2)
    assert "more epochs=" in fails("undecided", differs, recording).fix


def test_new_content_does_not_pass_for_a_new_order():
    def noise(epoch):
        return batches(
            (X + np.random.default_rng(epoch).normal(size=X.shape),), lambda _: range(200)
        )(0)

    assert "key=" in fails("undecided", differs, noise).fix


@pytest.mark.framework
@pytest.mark.parametrize("buffer", [2, 100, 600])
def test_a_small_buffer_is_not_well_shuffled(buffer):
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices(table(2000))
    found = fails("weak-shuffle", pc.assert_well_shuffled, rows.shuffle(buffer, seed=0).batch(32))
    assert (found.stage, "shuffle(2000)" in found.fix) == (f"shuffle({buffer})", True)
    pc.assert_well_shuffled(rows.shuffle(2000, seed=0).batch(32))


def test_mixing_without_a_source():
    x, y = table(2000)
    pc.assert_well_shuffled(batches((x, y)))

    def nearby(epoch):
        return np.argsort(np.arange(2000) + np.random.default_rng(epoch).normal(0, 100, 2000))

    fails("weak-shuffle", pc.assert_well_shuffled, batches((x, y), nearby))
    # Over data that is stored in random order that does no harm; over sorted classes it does.
    assert codes(batches((x, y), nearby)) == []
    assert codes(batches((x, np.sort(y)), nearby)) == ["weak-shuffle"]


@pytest.mark.framework
def test_stable():
    import tensorflow as tf

    pc.assert_stable(batches((X, Y), lambda _: range(200)))
    assert "another order" in fails("unstable-eval", pc.assert_stable, batches((X, Y))).message

    def jittered(epoch):
        return batches((X + epoch * (np.arange(200) == 70)[:, None], Y), lambda _: range(200))(0)

    found = fails("unstable-eval", pc.assert_stable, jittered)
    assert (found.step, "1 of 200 samples are different in batch[0]" in found.message) == (4, True)
    pc.assert_stable(tf.data.Dataset.from_tensor_slices(X).repeat().batch(30), steps_per_epoch=3)


@pytest.mark.framework
def test_reproducible():
    import tensorflow as tf

    def build(seed):
        return lambda: tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(200, seed).batch(20)

    pc.assert_reproducible(build(1))
    assert fails("irreproducible", pc.assert_reproducible, build(None)).stage == "shuffle(200)"

    def globally_seeded():
        np.random.seed(0)
        return batches((X, Y), lambda _: np.random.permutation(200))

    pc.assert_reproducible(globally_seeded)
