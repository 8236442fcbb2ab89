"""Planted stages sleep for far longer than the rest takes, so load cannot hide them."""

import time

import numpy as np
import pytest

import pipeline_checks as pc

tf = pytest.importorskip("tensorflow")
torch = pytest.importorskip("torch")
Dataset = tf.data.Dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


def nap(value):
    time.sleep(0.02)
    return value


def slow(value):
    return tf.ensure_shape(tf.numpy_function(nap, [value], value.dtype, False), value.shape)


def profile(pipeline, **options):
    return pc.profile(pipeline, max_seconds=0.01, **options)


def test_a_slow_map_is_named_with_its_place_and_its_cost():
    found = profile(Dataset.range(8).skip(0).map(slow).batch(4))
    assert [stage.label for stage in found.stages] == ["range", "skip(0)", "map(slow)", "batch(4)"]
    assert found.bottleneck.label == "map(slow)"
    assert "test_profile.py:" in found.bottleneck.where
    assert found.bottleneck.seconds > 0.08
    assert list(found.suggestions) == ["parallel-map", "cache"]
    assert "Bottleneck: map(slow)" in str(found)
    assert "<td>map(slow)</td>" in found._repr_html_()


def test_prefetch_is_advised_where_tensorflow_does_not_add_it():
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    assert "prefetch" in profile(Dataset.range(4).map(slow).with_options(options)).suggestions
    batched = Dataset.range(4).map(slow).batch(2).with_options(options)
    assert "prefetch" not in profile(batched).suggestions


def test_advice_that_is_already_taken_or_would_freeze_the_shuffle_is_not_given():
    found = profile(
        Dataset.range(8).shuffle(8).map(slow, num_parallel_calls=2).batch(4).prefetch(1)
    )
    assert (found.bottleneck.label, found.suggestions) == ("map(slow)", {})


@pytest.mark.parametrize(
    ("rest", "steps"),
    [
        (lambda rows: rows.filter(lambda row: row % 4 == 0).batch(2), None),
        (lambda rows: rows.repeat().shuffle(4).batch(2), 2),
        (lambda rows: rows.batch(4).unbatch().take(6).batch(3), None),
    ],
)
def test_stages_that_change_the_number_of_elements_do_not_get_the_blame(rest, steps):
    found = profile(rest(Dataset.range(8).map(slow)), steps=steps)
    assert found.bottleneck.label == "map(slow)"


def test_stages_that_cannot_be_told_apart_are_said_to_be_joined():
    endless = Dataset.range(4).repeat().filter(lambda row: row > 0).map(slow).batch(2)
    found = profile(endless, steps=2)
    assert found.bottleneck.label == "map(slow)"
    assert "includes range > repeat()" in str(found)


def test_what_a_cache_hides_is_not_the_bottleneck():
    found = profile(Dataset.range(8).map(slow).cache().repeat(4).batch(2).map(slow))
    assert [stage.cached for stage in found.stages] == [True, True, False, False, False, False]
    assert found.bottleneck is found.stages[-1]
    assert "first pass only" in str(found)


def test_per_row_slicing_is_blamed():
    found = profile(Dataset.from_tensor_slices(np.zeros((100_000, 10))).batch(20_000))
    assert "no-slicing" in found.suggestions


def test_a_cheap_map_on_single_rows_should_come_after_batch():
    found = profile(Dataset.range(4_000).map(lambda row: (row * 2 + 1) % 7).batch(2_000))
    assert {"batch-before-map", "parallel-map"} & set(found.suggestions)


def test_a_dataset_that_tensorflow_does_not_let_us_look_into_is_one_stage(monkeypatch):
    monkeypatch.delattr("pipeline_checks.adapters.tensorflow.private.graph_of")
    assert [stage.label for stage in profile(Dataset.range(4).batch(2)).stages] == ["dataset"]


class SlowRows:
    ready = False

    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert self.ready or torch.utils.data.get_worker_info() is None
        return nap(index)


class SlowStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(nap, range(8))


def get_ready(worker):
    torch.utils.data.get_worker_info().dataset.ready = True


def slow_collate(rows):
    return torch.tensor([nap(row) for row in rows])


WORKERS = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": get_ready}


@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (SlowRows(), {"batch_size": 4}, "fetch"),
        (SlowRows(), {"batch_size": None}, "fetch"),
        (SlowRows(), {"batch_size": 4, **WORKERS}, "fetch"),
        (SlowStream(), {"batch_size": 4}, "fetch"),
        (range(8), {"batch_size": 4, "collate_fn": slow_collate}, "collate"),
    ],
)
def test_a_data_loaders_slow_part_is_named(dataset, options, expected):
    found = profile(torch.utils.data.DataLoader(dataset, **options))
    assert found.bottleneck.label == expected
    assert "test_profile.py:" in found.bottleneck.where
    assert "more-workers" in found.suggestions


def test_starting_workers_for_next_to_no_work_is_transfer():
    found = profile(torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=1))
    assert (found.bottleneck.label, list(found.suggestions)) == ("transfer", ["persistent-workers"])


def test_bad_input():
    with pytest.raises(TypeError, match="pass a tf.data.Dataset or a DataLoader"):
        pc.profile([[1]])
    with pytest.raises(ValueError, match="pass steps="):
        pc.profile(Dataset.range(4).repeat())
    with pytest.raises(pc.PipelineAssertionError, match="empty"):
        pc.profile(Dataset.range(0))
