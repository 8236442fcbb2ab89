"""One of two torch.distributed ranks. Each records its own shard, and rank 0 gathers them."""

import os
import pickle
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.utils import data

import pipeline_checks as pc

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)


def rows(size=96):
    x = torch.rand(size, 5, generator=torch.Generator().manual_seed(0))
    return [{"x": x[i], "name": f"sample {i}"} for i in range(size)]


def sampled(dataset, **options):
    sampler = data.DistributedSampler(dataset, **options)
    loader = data.DataLoader(dataset, 8, sampler=sampler)

    def epoch_of(epoch):
        sampler.set_epoch(epoch)
        return loader

    return epoch_of


pipelines = {
    "sampler": sampled(rows()),
    "padded": sampled(rows(97)),
    "seeded by rank": sampled(rows(), seed=rank),
    "no sampler": data.DataLoader(rows(), 8, shuffle=True),
    "uneven": data.DataLoader(rows()[:64] if rank == 0 else rows()[64:], 8, shuffle=True),
}
gathered = {}
for name, pipeline in pipelines.items():
    gathered[name] = [None, None]
    distributed.all_gather_object(gathered[name], pc.record(pipeline))
if rank == 0:
    (folder / "gathered.pickle").write_bytes(pickle.dumps(gathered))
distributed.barrier()
distributed.destroy_process_group()
