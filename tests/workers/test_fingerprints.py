"""Ranks compare recordings made on other machines, perhaps by another release."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import torch

import pipeline_checks as pc

BATCHES = {
    "integers": np.array([1, -1]),
    "floats": np.array([0.5, 3.0], np.float32),
    "rows": np.arange(6, dtype=np.float32).reshape(2, 3),
    "long rows": np.arange(2048, dtype=np.int32).reshape(2, 1024),
    "text": ["a", "naïve"],
    "ragged": [np.array([1], np.int64), np.array([1, 2, 3], np.int64)],
    "sets": [{"cat", "dog", "eel"}, {"ant", "bee"}],
    "fields": {"x": np.eye(2, dtype=np.uint8), "name": ["a", "b"], "y": np.array([0, 1])},
}
PINNED = {
    "integers": [0x0000000000000001, 0xFFFFFFFFFFFFFFFF],
    "floats": [0x3FE0000000000000, 0x0000000000000003],
    "rows": [0x68A9D752AFF0AF1C, 0xF04A88CD3F110F29],
    "long rows": [0x87419285C7FFE93B, 0x9A7F7D5C38CF14DF],
    "text": [0xE6C632B61E964E1F, 0xCCCCBC10C2277808],
    "ragged": [0xE12EF9D2EB86CEEB, 0xED51A711C07F6EA6],
    "sets": [0xB0B60EB22ACC3D78, 0x1797ECFBC6C89476],
    "fields": [0xCE2618199863F0D9, 0xC2563A7EC9AA0F7D],
}
OTHER_PROCESS = """
import json, pickle, sys
import pipeline_checks as pc

batches = pickle.load(sys.stdin.buffer)
recordings = {name: pc.record([batch], batched=True) for name, batch in batches.items()}
print(json.dumps({name: each.epochs[0].ids.tolist() for name, each in recordings.items()}))
"""


def ids(batch):
    return pc.record([batch], batched=True).epochs[0].ids.tolist()


def test_fingerprints_are_pinned():
    assert {name: ids(batch) for name, batch in BATCHES.items()} == PINNED


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_other_processes_agree(hash_seed, pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-c", OTHER_PROCESS],
        input=pickle.dumps(BATCHES),
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        cwd=pytestconfig.rootpath,
        timeout=300,
    )
    assert json.loads(output) == PINNED


@pytest.mark.parametrize(
    "convert",
    [tf.constant, torch.tensor, np.asfortranarray, lambda rows: rows.astype(">f4")],
    ids=["tensorflow", "torch", "column-major", "big-endian"],
)
def test_the_container_does_not_matter(convert):
    assert ids(convert(BATCHES["rows"])) == PINNED["rows"]


def test_the_order_of_fields_does_not_matter():
    assert ids(dict(reversed(BATCHES["fields"].items()))) == PINNED["fields"]
