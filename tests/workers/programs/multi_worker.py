"""One of two MultiWorkerMirroredStrategy workers, which records its share of some datasets."""

import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import pipeline_checks as pc

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
cluster = {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]}  # the namespace has no other user
os.environ["TF_CONFIG"] = json.dumps(
    {"cluster": cluster, "task": {"type": "worker", "index": rank}}
)
strategy = tf.distribute.MultiWorkerMirroredStrategy()


def rows(size=96):
    x = np.random.default_rng(0).random((size, 5), np.float32)
    return tf.data.Dataset.from_tensor_slices((x, np.arange(size) % 4))


def auto_sharded(dataset, policy="DATA"):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy[policy]
    return strategy.experimental_distribute_dataset(dataset.batch(16).with_options(options))


def own_shard(context):
    shard = rows().shard(context.num_input_pipelines, context.input_pipeline_id)
    return shard.shuffle(48).batch(8)


pipelines = {
    "seeded": auto_sharded(rows().shuffle(96, seed=1)),
    "last batch of 1": auto_sharded(rows(97).shuffle(97, seed=1)),
    "unseeded": auto_sharded(rows().shuffle(96)),
    "policy off": auto_sharded(rows().shuffle(96, seed=1), "OFF"),
    "function": strategy.distribute_datasets_from_function(own_shard),
    "function without shard": strategy.distribute_datasets_from_function(
        lambda _: rows().shuffle(96).batch(8)
    ),
}
recordings = {name: pc.record(pipeline, timeout=300) for name, pipeline in pipelines.items()}
(folder / f"{rank}.pickle").write_bytes(pickle.dumps(recordings))
# Neither worker may leave while the other still needs it.
strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None).numpy()
