import itertools
import threading

import datasets
import grain
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import pipeline_checks as pc
from tests.support import failure

SIZE, BATCH = 40, 4
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes|set_vital)")


@pytest.fixture(autouse=True)
def no_global_seed():
    tf.random.set_seed(None)


class Handmade:
    """A loader with a state, which can be told to leave a part of it out."""

    def __init__(self, forget=(), ahead=0, size=SIZE):
        self.forget, self.ahead, self.size = forget, ahead, size
        self.epoch = self.position = 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(self.size)
        while self.position < self.size:
            self.position += BATCH
            yield order[self.position - BATCH : self.position]
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        state = {"epoch": self.epoch, "position": self.position + self.ahead}
        return {name: value for name, value in state.items() if name not in self.forget}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("size", [SIZE, BATCH, SIZE + 1])
def test_a_whole_state_passes(size):
    pc.assert_resumable(lambda: Handmade(size=size))


def test_wrong_at_the_start():
    with failure("not-resumable", "before the first step", "step 2 in place of epoch 1, step 1"):
        pc.assert_resumable(lambda: Handmade(ahead=BATCH))


def test_wrong_mid_epoch():
    with failure("not-resumable", "after epoch 1, step 5", "step 1 in place of") as caught:
        pc.assert_resumable(lambda: Handmade(forget=["position"]))
    finding = caught.value.findings[0]
    assert (finding.epoch, finding.step) == (1, 6)


def test_wrong_only_at_the_last_step():
    class Wraps(Handmade):
        def state_dict(self):
            return {"epoch": self.epoch, "position": self.position % SIZE}

    with failure("not-resumable", "after epoch 1, step 10", "in place of epoch 2, step 1"):
        pc.assert_resumable(Wraps)


def test_wrong_only_when_saved_in_a_later_epoch():
    with failure("not-resumable", "after epoch 2, step 5", "epoch 1, step 6 in place of epoch 2"):
        pc.assert_resumable(lambda: Handmade(forget=["epoch"]))


def test_key_compares_only_the_ids():
    noise = np.random.default_rng(0)

    class Augmented(Handmade):
        def __iter__(self):
            return ({"id": ids, "x": noise.random(len(ids))} for ids in super().__iter__())

    with failure("not-resumable", "in batch['x']", "pass key="):
        pc.assert_resumable(Augmented)
    pc.assert_resumable(Augmented, key=lambda batch: batch["id"])
    with failure("not-resumable", "in place of"):
        pc.assert_resumable(lambda: Augmented(["position"]), key=lambda batch: batch["id"])


def test_a_state_that_cannot_be_loaded():
    class Refuses(Handmade):
        def load_state_dict(self, state):
            raise KeyError("offset")

    with failure("not-resumable", "cannot be restored", "KeyError: 'offset'"):
        pc.assert_resumable(Refuses)


def test_a_restore_that_hangs():
    class Hangs(Handmade):
        def load_state_dict(self, state):
            threading.Event().wait()

    with failure("stalls", "epoch 1, step 1"):
        pc.assert_resumable(Hangs, timeout=1)


def test_nothing_passes_without_evidence():
    with failure("empty"):
        pc.assert_resumable(lambda: Handmade(size=0))
    with failure("not-resumable", "neither get_state() nor state_dict()"):
        pc.assert_resumable(lambda: [np.arange(4)])
    with failure("undecided", "all its batches are the same"):
        pc.assert_resumable(lambda: tf.data.Dataset.from_tensors([1]).repeat(), steps_per_epoch=4)


def test_bad_calls():
    with pytest.raises(TypeError, match="build"):
        pc.assert_resumable(Handmade())
    with pytest.raises(TypeError, match="returned a function"):
        pc.assert_resumable(lambda: Handmade)
    with pytest.raises(ValueError, match="pass steps_per_epoch="):
        pc.assert_resumable(lambda: itertools.cycle([np.arange(4)]))


def numbers():
    return tf.data.Dataset.range(SIZE)


def stateless_noise(x):
    return tf.random.stateless_uniform([2], [x, 0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers().shuffle(SIZE, seed=1).batch(BATCH),
        lambda: numbers().shuffle(SIZE, seed=1).repeat().batch(7).prefetch(2),
        lambda: numbers().cache().shuffle(9, seed=1).map(stateless_noise, 2).batch(BATCH).repeat(2),
        lambda: numbers().shuffle(SIZE, seed=1).map(tf.range).padded_batch(BATCH),
    ],
    ids=["finite", "endless", "cached and parallel", "padded"],
)
def test_tf_data_resumes(build):
    pc.assert_resumable(build)


@pytest.mark.parametrize("repeats", [1, None])
def test_tf_data_unseeded_shuffle_parts_at_the_epochs_end(repeats):
    with failure("not-resumable", "has no seed") as caught:
        pc.assert_resumable(lambda: numbers().shuffle(SIZE).batch(BATCH).repeat(repeats))
    assert caught.value.findings[0].stage == "shuffle(40)"


def test_tf_data_stream_without_a_size():
    def build():
        return numbers().filter(lambda x: x < 30).shuffle(SIZE, seed=1).repeat().batch(BATCH)

    pc.assert_resumable(build, steps_per_epoch=8)


def jitter(x):
    return tf.cast(x, tf.float32) + tf.random.uniform([])


def in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.negative, [x], tf.int64), [])


@pytest.mark.parametrize(
    ("build", "stage"),
    [
        (lambda: numbers().map(stateless_noise).map(jitter).batch(BATCH), "map(jitter)"),
        (lambda: numbers().map(in_python).batch(BATCH), "map(in_python)"),
        (lambda: tf.data.Dataset.from_generator(lambda: range(9), tf.int64), "from_generator"),
        (
            lambda: numbers().batch(BATCH).apply(tf.data.experimental.prefetch_to_device("/CPU:1")),
            "prefetch_to_device(/CPU:1)",
        ),
    ],
)
def test_tf_data_names_the_stage_that_cannot_be_saved(build, stage):
    with failure("not-resumable", "cannot be saved") as caught:
        pc.assert_resumable(build)
    assert caught.value.findings[0].stage == stage


def test_tf_data_state_that_is_ignored_is_still_caught():
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    with failure("not-resumable", "differs from the unbroken run") as caught:
        pc.assert_resumable(lambda: numbers().map(jitter).batch(BATCH).with_options(options))
    assert caught.value.findings[0].stage == "map(jitter)"


def grain_loader():
    return grain.DataLoader(
        data_source=grain.sources.RangeDataSource(0, SIZE, 1),
        sampler=grain.samplers.IndexSampler(SIZE, shuffle=True, seed=1),
        operations=[grain.transforms.Batch(BATCH)],
        read_options=grain.ReadOptions(2, 4),
    )


def grain_stream(seed=1):
    rows = grain.MapDataset.range(SIZE).shuffle(seed).repeat()
    return rows.to_iter_dataset(grain.ReadOptions(2, 4)).batch(BATCH)


@pytest.mark.parametrize(
    "build",
    [lambda: grain.MapDataset.range(SIZE).shuffle(1).batch(BATCH), grain_stream, grain_loader],
    ids=["map dataset", "endless stream", "loader"],
)
def test_grain_resumes(build):
    pc.assert_resumable(build)


def test_grain_iterator_resumes():
    pc.assert_resumable(lambda: iter(grain_stream()), steps_per_epoch=10)


def test_grain_seeded_anew_by_each_run():
    seeds = itertools.count()
    with failure("not-resumable", "epoch 1, step 1"):
        pc.assert_resumable(lambda: grain_stream(next(seeds)))


def tensors():
    return data.TensorDataset(torch.arange(SIZE))


@pytest.mark.parametrize("workers", [0, 1])
def test_stateful_loader_resumes(workers):
    def build():
        sampler = StatefulDistributedSampler(tensors(), num_replicas=2, rank=0)
        return StatefulDataLoader(tensors(), BATCH, sampler=sampler, num_workers=workers)

    pc.assert_resumable(build)


def test_stateful_loader_with_its_own_shuffle_resumes():
    pc.assert_resumable(lambda: StatefulDataLoader(tensors(), BATCH, shuffle=True))


def test_stateful_loader_over_a_sampler_without_state():
    def build():
        generator = torch.Generator().manual_seed(0)
        sampler = data.RandomSampler(tensors(), generator=generator)
        return StatefulDataLoader(tensors(), BATCH, sampler=sampler)

    with failure("not-resumable", "after epoch 2, step 5") as caught:
        pc.assert_resumable(build)
    assert caught.value.findings[0].stage == "RandomSampler"


def test_plain_data_loader_has_no_state():
    with failure("not-resumable", "A DataLoader keeps no state", "StatefulDataLoader"):
        pc.assert_resumable(lambda: data.DataLoader(tensors(), BATCH))


def table():
    return datasets.Dataset.from_dict({"id": range(SIZE)})


def test_hugging_face_stream_resumes():
    pc.assert_resumable(lambda: table().shuffle(seed=0).to_iterable_dataset(num_shards=4))
    pc.assert_resumable(lambda: StatefulDataLoader(table().to_iterable_dataset(4), BATCH))


def test_hugging_face_shuffle_buffer_is_lost():
    with failure("not-resumable", "shuffle buffer"):
        pc.assert_resumable(lambda: table().to_iterable_dataset().shuffle(seed=0, buffer_size=8))


def test_hugging_face_table_has_no_state():
    with failure("not-resumable", "to_iterable_dataset()"):
        pc.assert_resumable(table)
