"""A tf.data service with two workers, and recordings of what it serves."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import pipeline_checks as pc

service = tf.data.experimental.service
dispatcher = service.DispatchServer()
address = dispatcher.target.removeprefix("grpc://")
workers = [service.WorkerServer(service.WorkerConfig(address)) for _ in range(2)]
x = np.random.default_rng(0).random((96, 5), np.float32)


def served(policy):
    dataset = tf.data.Dataset.from_tensor_slices(x).shuffle(96)
    distribute = service.distribute(service.ShardingPolicy[policy], dispatcher.target)
    return dataset.apply(distribute).batch(8)


recordings = {policy: pc.record(served(policy), timeout=300) for policy in ("OFF", "DYNAMIC")}
Path(sys.argv[2], "recordings.pickle").write_bytes(pickle.dumps(recordings))
for worker in workers:  # before the dispatcher, which they would keep calling
    worker.stop()
