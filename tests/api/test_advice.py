"""Each diagnosis names the guilty stage, and the fix that it gives makes the audit come out clean."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils import data

import pipeline_checks as pc
from tests.support import codes, table

N = 640
X, Y = table(N)
SORTED = np.sort(Y)


def rows(y=Y):
    return tf.data.Dataset.from_tensor_slices((X, y))


def jitter(x, y):
    return x + tf.random.normal([6], stddev=0.1), y


def seeded_jitter(x, y):
    return x + tf.random.normal([6], stddev=0.1, seed=3), y


def numpy_jitter(x, y):
    return x * np.random.uniform(0.5, 1.5), y


def generator_jitter():
    generator = tf.random.Generator.from_seed(3)
    return lambda x, y: (x + generator.normal([6], stddev=0.1), y)


def stateless(rerandomize):
    seeds = tf.data.Dataset.random(1, rerandomize_each_iteration=rerandomize).batch(2)
    noisy = tf.data.Dataset.zip(rows(), seeds).map(
        lambda row, seed: (row[0] + tf.random.stateless_normal([6], seed), row[1])
    )
    return {"pipeline": noisy.shuffle(N).batch(32), "augmented": True}


def split(mixed):
    return {
        "pipeline": mixed.skip(128).shuffle(N).batch(32),
        "validation": mixed.take(128).batch(32),
    }


def views(samples):
    return tf.data.Dataset.zip(samples.map(lambda x, _: x), samples.map(lambda _, y: y))


def stream(dataset):
    return {"pipeline": dataset, "steps_per_epoch": 20}


def files(then):
    parts = tf.data.Dataset.from_tensor_slices((X.reshape(16, 40, 6), Y.reshape(16, 40)))
    records = parts.shuffle(16).flat_map(lambda x, y: tf.data.Dataset.from_tensor_slices((x, y)))
    return then(records).batch(32)


def inner_shuffle(*sample):
    return tf.data.Dataset.from_tensor_slices(sample).shuffle(N, seed=1)


class Stream(data.IterableDataset):
    def __init__(self, split=True):
        self.split, self.epoch = split, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker, order = data.get_worker_info(), np.random.default_rng(self.epoch).permutation(N)
        return (
            (X[i], Y[i]) for i in (order[worker.id :: worker.num_workers] if self.split else order)
        )


class Shifted(data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 160

    def __getitem__(self, i):
        return np.roll(np.r_[X[i], X[i + 200]], self.rng.integers(12)), Y[i], i


def reseed(_):
    worker = data.get_worker_info()
    worker.dataset.rng = np.random.default_rng(worker.seed)


TENSORS = data.TensorDataset(torch.tensor(X), torch.tensor(Y))


def loader(dataset=TENSORS, **options):
    return data.DataLoader(dataset, batch_size=48, **options)


def seeded():
    return torch.Generator().manual_seed(0)


def with_epochs(made):
    owner = made.dataset if hasattr(made.dataset, "set_epoch") else made.sampler
    return lambda epoch: owner.set_epoch(epoch) or made


def rank(number, seed=0):
    return loader(sampler=data.DistributedSampler(TENSORS, 2, number, seed=seed))


def rebuilt(build):
    return {"pipeline": build(), "rebuild": build}


def evaluated(pipeline):
    return {"pipeline": pipeline, "role": "eval"}


# code, the guilty stage, words of the fix, the broken pipeline, and the pipeline with that fix
# fmt: off
ADVICE = {
    "cache after shuffle": ("frozen-shuffle", "cache()", "cache() before shuffle()",
        lambda: rows().shuffle(N).cache().batch(32), lambda: rows().cache().shuffle(N).batch(32)),
    "cache after batch": ("frozen-batches", "cache()", "before shuffle() and batch()",
        lambda: rows().shuffle(N).batch(32).cache().shuffle(20), lambda: rows().cache().shuffle(N).batch(32).shuffle(20)),
    "cache after augmentation": ("frozen-augmentation", "cache()", "cache() before the map",
        lambda: rows().map(jitter).cache().shuffle(N).batch(32), lambda: rows().cache().map(jitter).shuffle(N).batch(32)),
    "batch before shuffle": ("frozen-batches", "batch(32)", "shuffle() before batch()",
        lambda: rows().batch(32).shuffle(N), lambda: rows().shuffle(N).batch(32)),
    "no shuffle": ("unshuffled", "batch(32)", "shuffle() before batch()",
        lambda: rows().batch(32), lambda: rows().shuffle(N).batch(32)),
    "no reshuffle": ("frozen-shuffle", "shuffle(640, reshuffle_each_iteration=False)", "remove that argument",
        lambda: rows().shuffle(N, reshuffle_each_iteration=False).batch(32), lambda: rows().shuffle(N).batch(32)),
    "seeded inner shuffle": ("frozen-shuffle", "flat_map(inner_shuffle)", "out of the function",
        lambda: tf.data.Dataset.from_tensors((X, Y)).flat_map(inner_shuffle).batch(32),
        lambda: tf.data.Dataset.from_tensors((X, Y)).unbatch().shuffle(N, seed=1).batch(32)),
    "repeat before shuffle": ("duplicate-samples", "shuffle(640)", "shuffle() before repeat()",
        lambda: stream(rows().repeat().shuffle(N).batch(32)), lambda: stream(rows().shuffle(N).repeat().batch(32))),
    "endless repeat": ("never-ends", "repeat()", "steps_per_epoch=20",
        lambda: rows().shuffle(N).batch(32).repeat(), lambda: stream(rows().shuffle(N).batch(32).repeat())),
    "counted repeat": ("duplicate-samples", "repeat(2)", "remove it",
        lambda: {"pipeline": rows().shuffle(N).repeat(2).batch(32), "size": N}, lambda: {"pipeline": rows().shuffle(N).batch(32), "size": N}),
    "skip over a shuffle": ("leakage", "skip(128)", "reshuffle_each_iteration=False",
        lambda: split(rows().shuffle(N)), lambda: split(rows().shuffle(N, 1, reshuffle_each_iteration=False))),
    "take over a shuffle": ("unstable-eval", "take(128)", "reshuffle_each_iteration=False",
        lambda: evaluated(rows().shuffle(N).take(128).batch(32)),
        lambda: evaluated(rows().shuffle(N, 1, reshuffle_each_iteration=False).take(128).batch(32))),
    "shard over a shuffle": ("shard-overlap", "shard(2, 0)", "shard() before shuffle()",
        lambda: {"shards": [rows().shuffle(N).shard(2, i).batch(32) for i in (0, 1)]},
        lambda: {"shards": [rows().shard(2, i).shuffle(N).batch(32) for i in (0, 1)]}),
    "zip over a shuffle": ("misaligned", "zip()", "zip first",
        lambda: views(rows().shuffle(N)).batch(32), lambda: views(rows()).shuffle(N).batch(32)),
    "small buffer": ("weak-shuffle", "shuffle(50)", "shuffle(640)",
        lambda: rows(SORTED).shuffle(50).batch(32), lambda: rows(SORTED).shuffle(640).batch(32)),
    "only files shuffled": ("weak-shuffle", "flat_map(lambda)", "shuffle() on the records",
        lambda: files(lambda records: records), lambda: files(lambda records: records.shuffle(N))),
    "numpy in a map": ("frozen-augmentation", "map(numpy_jitter)", "tf.random",
        lambda: rows().map(numpy_jitter).shuffle(N).batch(32), lambda: rows().map(jitter).shuffle(N).batch(32)),
    "seeded op": ("frozen-augmentation", "map(seeded_jitter)", "tf.random.Generator",
        lambda: rows().shuffle(N).map(seeded_jitter).batch(32), lambda: rows().shuffle(N).map(generator_jitter()).batch(32)),
    "seeded op, repeated": ("frozen-augmentation", "map(seeded_jitter)", "repeat() after the map",
        lambda: rows().shuffle(N).map(seeded_jitter).batch(32), lambda: stream(rows().shuffle(N).map(seeded_jitter).batch(32).repeat())),
    "seeds that restart": ("frozen-augmentation", "zip()", "rerandomize_each_iteration=True",
        lambda: stateless(False), lambda: stateless(True)),
    "batched twice": ("bad-shape", "batch(4)", "remove the second batch()",
        lambda: rows().shuffle(N).batch(32).batch(4), lambda: rows().shuffle(N).batch(32)),
    "batched twice, unevenly": ("bad-shape", "batch(4)", "rebatch()",
        lambda: rows().shuffle(N).batch(48).batch(4), lambda: rows().shuffle(N).batch(48).rebatch(4)),
    "skip after batch": ("empty", "skip(100)", "skip() before batch()",
        lambda: rows().batch(32).skip(100).shuffle(N), lambda: rows().skip(100).shuffle(N).batch(32)),
    "dropped remainder": ("missing-samples", "batch(48, drop_remainder=True)", "drop_remainder=False",
        lambda: evaluated(rows().batch(48, drop_remainder=True)), lambda: evaluated(rows().batch(48))),
    "augmented evaluation": ("unstable-eval", "map(jitter)", "training data only",
        lambda: evaluated(rows().map(jitter).batch(32)), lambda: evaluated(rows().batch(32))),
    "unseeded shuffle": ("irreproducible", "shuffle(640)", "seed=",
        lambda: rebuilt(lambda: rows().shuffle(N).batch(32)), lambda: rebuilt(lambda: rows().shuffle(N, seed=1).batch(32))),
    "torch: no shuffle": ("unshuffled", "SequentialSampler", "shuffle=True",
        loader, lambda: loader(shuffle=True)),
    "torch: no set_epoch": ("frozen-shuffle", "DistributedSampler", "set_epoch(epoch)",
        lambda: rank(0), lambda: with_epochs(rank(0))),
    "torch: a seed per rank": ("shard-overlap", "DistributedSampler", "the same seed",
        lambda: {"shards": [with_epochs(rank(i, seed=9 * i)) for i in (0, 1)]}, lambda: {"shards": [with_epochs(rank(i)) for i in (0, 1)]}),
    "torch: not split by worker": ("duplicate-samples", "Stream", "get_worker_info()",
        lambda: with_epochs(loader(Stream(split=False), num_workers=2)), lambda: with_epochs(loader(Stream(), num_workers=2))),
    "torch: stale workers": ("frozen-shuffle", "DataLoader(batch_size=48, num_workers=2, persistent_workers=True)", "persistent_workers=False",
        lambda: with_epochs(loader(Stream(), num_workers=2, persistent_workers=True)), lambda: with_epochs(loader(Stream(), num_workers=2))),
    "torch: a copied generator": ("frozen-augmentation", "Shifted", "worker_init_fn",
        lambda: loader(Shifted(), shuffle=True, num_workers=2, generator=seeded()),
        lambda: loader(Shifted(), shuffle=True, num_workers=2, generator=seeded(), worker_init_fn=reseed)),
    "torch: class weights": ("collapsed-sampler", "WeightedRandomSampler", "one weight per sample",
        lambda: loader(sampler=data.WeightedRandomSampler([1, 2, 3, 4], N)), lambda: loader(sampler=data.WeightedRandomSampler(Y + 1, N))),
    "torch: replacement": ("duplicate-samples", "RandomSampler", "replacement=False",
        lambda: loader(sampler=data.RandomSampler(TENSORS, replacement=True)), lambda: loader(sampler=data.RandomSampler(TENSORS))),
    "torch: a spent sampler": ("runs-out", "generator", "starts afresh",
        lambda: loader(sampler=iter(data.RandomSampler(TENSORS))), lambda: loader(sampler=data.RandomSampler(TENSORS))),
    "torch: shuffled evaluation": ("unstable-eval", "RandomSampler", "shuffle=False",
        lambda: evaluated(loader(shuffle=True)), lambda: evaluated(loader())),
    "torch: drop_last": ("missing-samples", "DataLoader(batch_size=48, drop_last=True)", "drop_last=False",
        lambda: evaluated(loader(drop_last=True)), lambda: evaluated(loader())),
    "torch: no generator": ("irreproducible", "RandomSampler", "generator=",
        lambda: rebuilt(lambda: loader(shuffle=True)), lambda: rebuilt(lambda: loader(shuffle=True, generator=seeded()))),
}
# fmt: on


def arguments(made):
    return made if isinstance(made, dict) else {"pipeline": made}


@pytest.mark.parametrize(("code", "stage", "fix", "broken", "fixed"), ADVICE.values(), ids=ADVICE)
def test_the_advice_works(code, stage, fix, broken, fixed):
    report = pc.audit(**arguments(broken()))
    assert [(found.code, found.stage) for found in report.findings] == [(code, stage)], report
    assert fix in report.findings[0].fix
    assert codes(**arguments(fixed())) == []


def test_a_map_function_comes_with_its_file_and_line():
    (found,) = pc.audit(rows().map(numpy_jitter).shuffle(N).batch(32)).findings
    assert f"test_advice.py:{numpy_jitter.__code__.co_firstlineno}" in found.cause
    assert "np.random.uniform" in found.cause
