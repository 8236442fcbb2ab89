"""Every kind of leaf is read rightly, or refused by name."""

import io
import pathlib
import threading
import warnings

import numpy as np
import pyarrow
import pytest
import scipy.sparse
import tensorflow as tf
import torch

import pipeline_checks as pc
from tests.support import codes, failure

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 12))
WIDE = np.where(RNG.random((240, 6000)) < 0.005, RNG.random((240, 6000)), 0).astype("float32")


class Molecule:
    def __init__(self, atoms):
        self.atoms = atoms

    def __repr__(self):
        return "Molecule()"


def records(x):
    rows = np.zeros(len(x), [("x", "f8", (12,)), ("kind", "i4")])
    rows["x"] = x
    return rows


OF_NUMBERS = {
    "masked": lambda x: np.ma.masked_less(x, -3),
    "structured": records,
    "object": lambda x: np.array([["text", *row] for row in x], object),
    "nested lists": lambda x: [[row[:5].tolist(), row[5:].tolist()] for row in x],
    "lists of arrays": lambda x: [[row[:5], row[5:]] for row in x],
    "complex": lambda x: np.nan_to_num(x) + 1j * x,
    "arrow": lambda x: pyarrow.table({"x": list(x), "time": np.zeros(len(x), "datetime64[s]")}),
    "csr": scipy.sparse.csr_matrix,
    "torch sparse": lambda x: torch.tensor(x).to_sparse(),
    "tf sparse": tf.sparse.from_dense,
}
KINDS = {
    **{name: lambda rows, make=make: make(X[rows]) for name, make in OF_NUMBERS.items()},
    "wide csr": lambda rows: scipy.sparse.csr_matrix(WIDE[rows]),
    "mostly zeros": lambda rows: WIDE[rows],
    "booleans": lambda rows: WIDE[rows] > 0,
    "paths": lambda rows: [pathlib.PurePath(f"images/{X[row, 0]}.png") for row in rows],
    "byte streams": lambda rows: [io.BytesIO(X[row].tobytes()) for row in rows],
    "objects": lambda rows: [Molecule(X[row].tolist()) for row in rows],
}


def pipeline(leaf_of, rows):
    def epoch(epoch):
        order = np.random.default_rng(epoch).permutation(rows)
        return ((leaf_of(part), part % 4) for part in np.array_split(order, len(order) // 16))

    return epoch


@pytest.mark.parametrize("leaf_of", KINDS.values(), ids=KINDS)
def test_samples_are_told_apart_and_three_leaked_ones_are_found(leaf_of):
    train = pipeline(leaf_of, range(192))
    assert codes(train, size=192, validation=pipeline(leaf_of, range(192, 240))) == []
    with failure("leakage", "3 of the 51"):
        pc.assert_disjoint(train, pipeline(leaf_of, range(189, 240)))


@pytest.mark.parametrize("make", OF_NUMBERS.values(), ids=OF_NUMBERS)
def test_nan_is_found(make):
    x = X.copy()
    x[17, 3] = np.nan
    assert codes(pipeline(lambda rows: make(x[rows]), range(240))) == ["non-finite"]


def test_what_lies_under_a_mask_is_no_part_of_a_sample():
    hidden = np.ma.masked_invalid(np.where(X > 2, np.nan, X))
    assert codes(pipeline(hidden.__getitem__, range(240))) == []


def test_an_object_with_no_content_is_refused_by_name():
    with pytest.raises(TypeError, match=r"batch\[0\] holds a lock"):
        pc.audit(pipeline(lambda rows: [threading.Lock() for _ in rows], range(32)))


def test_time_first_batches_are_counted_by_sample():
    tokens = torch.as_tensor(RNG.integers(1, 3000, (256, 40)))
    pairs = [(row[: 6 + n % 14], row[20 : 25 + n % 13]) for n, row in enumerate(tokens)]

    def collate(samples):
        return tuple(torch.nn.utils.rnn.pad_sequence(list(side)) for side in zip(*samples))

    loader = torch.utils.data.DataLoader(pairs, 32, collate_fn=collate)
    pc.assert_batch_size(loader, 32)
    pc.assert_batch_size(list(loader), 32)


def test_an_empty_first_batch_says_nothing_of_the_layout():
    rest = pipeline(lambda rows: list(X[rows]), range(240))
    pc.assert_epoch_coverage(lambda epoch: [([], []), *rest(epoch)], size=240)


def test_infinities_raise_no_numpy_warning():
    x = X.copy()
    x[5], x[6] = np.inf, -np.inf
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert codes((x, np.arange(240) % 4), validation_split=0.2) == ["non-finite"]
