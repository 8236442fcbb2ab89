"""Scenarios 5, 12 and 15: faults that look like the model's."""

import numpy as np

import pipeline_checks as pc
from fixtures.scenarios import classifier, reload, serving, towers
from tests.support import failure


def test_05_model_trains_well_and_serves_a_constant():
    network = classifier.fit(classifier.model(192, 4), [serving.training_loader()] * 5)

    def answers(broken):
        logits = map(classifier.predictor(network), serving.served(broken=broken))
        return np.concatenate([batch.argmax(1) for batch in logits])

    assert len(set(answers(broken=True))) == 1
    assert np.mean(answers(broken=False) == serving.LABELS[384:]) > 0.9


def test_05_serving_scales_differently():
    with failure("skew", "batch[0]", "-1.99"):
        pc.assert_same_preprocessing(serving.training_loader(), serving.served(broken=True))
    pc.assert_same_preprocessing(serving.training_loader(), serving.served(broken=False))


def test_05_transforms_disagree_on_the_same_images():
    def one_by_one(images):
        return np.stack([serving.training_transform(image) for image in images])

    with failure("skew", "step 1"):
        pc.assert_same_outputs(one_by_one, serving.serving_transform, over=serving.requests())
    pc.assert_same_outputs(one_by_one, serving.training_transform, over=serving.requests())


def test_12_split_changes_with_every_run():
    with failure("irreproducible", "step 1"):
        pc.assert_reproducible(lambda: reload.split(seed=None)[1])
    pc.assert_reproducible(lambda: reload.split(seed=0)[1])


def test_12_later_run_tests_on_rows_that_were_trained_on():
    with failure("leakage", "of the 100"):
        pc.assert_disjoint(reload.split(seed=None)[0], reload.split(seed=None)[1])
    pc.assert_disjoint(reload.split(seed=0)[0], reload.split(seed=0)[1])


def test_12_weights_are_not_restored(tmp_path):
    path, test = tmp_path / "model.pt", reload.split(seed=0)[1]
    trained = classifier.predictor(reload.train_and_save(path))
    broken, fixed = (classifier.predictor(reload.restore(path, broken=b)) for b in (True, False))
    with failure("skew", "step 1"):
        pc.assert_same_outputs(trained, broken, over=test)
    pc.assert_same_outputs(trained, fixed, over=test)


def test_15_towers_get_the_same_batches():
    with failure("shard-overlap", "share 640"):
        pc.assert_shards_partition(towers.inputs(sharded=False))
    pc.assert_shards_partition(towers.inputs(sharded=True))


def test_15_batches_are_not_on_the_second_device():
    with failure("wrong-device", "cpu:0", "cpu:1", "prefetch_to_device"):
        pc.assert_on_device(towers.placed("/CPU:1", map_last=True), "/CPU:1")
    pc.assert_on_device(towers.placed("/CPU:1", map_last=False), "/CPU:1")


def test_15_device_waits_for_its_input():
    """The wait is 74% before the fix and next to none after, both far from the limit."""
    limits = {"step": towers.device_step, "max_wait": 0.3}
    with failure("input-bound", "30%"):
        pc.assert_not_input_bound(towers.from_slow_storage(read_once=False), **limits)
    pc.assert_not_input_bound(towers.from_slow_storage(read_once=True), **limits)


def test_15_zero_weights_never_learn():
    batches = towers.host_batches()
    with failure("not-learning", "from 1.38", "to 1.38"):
        pc.assert_loss_decreases(towers.training_step(zero_weights=True), batches)
    pc.assert_loss_decreases(towers.training_step(zero_weights=False), batches)
