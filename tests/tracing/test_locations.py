"""A finding points at the user's line that built the guilty stage."""

import linecache

import numpy as np
import pytest

import pipeline_checks as pc

X = np.random.default_rng(0).normal(size=(96, 8))


def blamed_line(pipeline):
    file, line = pc.audit(pipeline).findings[0].location.rsplit(":", 1)
    return linecache.getline(file, int(line)).strip()


def test_a_tf_data_stage():
    rows = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(X).shuffle(96)
    rows = rows.cache()
    assert blamed_line(rows.batch(8)) == "rows = rows.cache()"


def test_a_sampler_and_a_loader():
    data = pytest.importorskip("torch").utils.data
    sampler = data.DistributedSampler(X, 2, 0)
    loader = data.DataLoader(X, 8, sampler=sampler)
    assert blamed_line(loader).startswith("sampler = ")
    loader = data.DataLoader(X, 8)
    assert blamed_line(loader) == "loader = data.DataLoader(X, 8)"


def test_a_grain_stage():
    rows = pytest.importorskip("grain").MapDataset.source(list(X))
    rows = rows.shuffle(0)
    assert blamed_line(rows.batch(8)) == "rows = rows.shuffle(0)"


def test_the_line_that_raises():
    def batches():
        yield X[:8]
        yield X[8:16, 99]

    assert blamed_line(batches) == "yield X[8:16, 99]"
