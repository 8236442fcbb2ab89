"""Every kind of batch: it is counted rightly, and its samples keep their fingerprints."""

import dataclasses
import gc
import weakref
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch

import pipeline_checks as pc
from tests.support import codes, fails, permutation, table

N = 62
X, Y = table(N)
RNG = np.random.default_rng(1)
TOKENS = [RNG.integers(5, 900, RNG.integers(3, 20)) for _ in range(N)]
PICTURES = [RNG.random((2, RNG.integers(3, 9), RNG.integers(3, 9))) for _ in range(N)]
TEXTS = np.array([" ".join(map(str, tokens)) for tokens in TOKENS])
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass
class Batch:
    x: np.ndarray
    spans: list
    task: str
    nothing: None = None


def padded(arrays, value, left=False):
    most = np.max([array.shape for array in arrays], axis=0)
    widths = ([(m - n, 0) if left else (0, m - n) for m, n in zip(most, a.shape)] for a in arrays)
    return np.stack([np.pad(a, w, constant_values=value) for a, w in zip(arrays, widths)])


def of(items, rows):
    return [items[row] for row in rows]


def with_mask(rows, value, left):
    ids = padded(of(TOKENS, rows), value, left)
    return {"ids": ids, "mask": (ids != value).astype("int64"), "label": Y[rows]}


STRUCTURES = {
    "array": lambda r: X[r],
    "list": lambda r: [X[r], Y[r]],
    "nest": lambda r: ({"a": X[r], "b": (X[r] * 2, None)}, Y[r]),
    "named tuple": lambda r: Pair(X[r], Y[r]),
    "dataclass": lambda r: Batch(X[r], of(TOKENS, r), "tagging"),
    "constants": lambda r: {"x": X[r], "y": Y[r], "scale": 0.5, "weights": np.float32([1, 2, 3])},
    "constant as long as a batch": lambda r: {"x": X[r], "y": Y[r], "w": np.linspace(0, 1, 12)},
    "constant as long as the last batch": lambda r: {"x": X[r], "y": Y[r], "size": (224, 224)},
    "strings": lambda r: TEXTS[r].tolist(),
    "string tensor": lambda r: (tf.constant(TEXTS[r]), Y[r]),
    "list of samples": lambda r: [(X[row], Y[row]) for row in r],
    "list of dicts": lambda r: [{"t": TOKENS[row].tolist(), "y": int(Y[row])} for row in r],
    "detection": lambda r: (tuple(of(PICTURES, r)), tuple({"boxes": TOKENS[row]} for row in r)),
    "frame": lambda r: pd.DataFrame({"a": X[r, 0], "text": TEXTS[r], "y": pd.Categorical(Y[r])}),
    "ragged": lambda r: tf.ragged.constant([t.tolist() for t in of(TOKENS, r)]),
    "sparse": lambda r: tf.sparse.from_dense(padded(of(TOKENS, r), 0)),
    "torch sparse": lambda r: torch.tensor(X[r]).to_sparse(),
    "bfloat16": lambda r: (tf.cast(X[r], tf.bfloat16), torch.tensor(X[r]).bfloat16()),
    "other dtypes": lambda r: (X[r] * 1j, X[r] > 0, X[r].astype(">f4"), r.astype("datetime64[D]")),
    "strided": lambda r: np.asfortranarray(X[r]),
    "needs a gradient": lambda r: torch.tensor(X[r], requires_grad=True),
    "zero padding": lambda r: with_mask(r, 0, False),
    "other padding": lambda r: with_mask(r, 1, False),
    "left padding": lambda r: with_mask(r, 2, True),
    "padded pictures": lambda r: (padded(of(PICTURES, r), 0), Y[r]),
    "NaN-free float padding": lambda r: (padded(of(PICTURES, r), -1.0), Y[r]),
    "time first": lambda r: (padded(of(TOKENS, r), 0).T, Y[r]),
}


def pipeline(make, order):
    return lambda epoch: (make(order(epoch)[at : at + 12]) for at in range(0, N, 12))


@pytest.mark.parametrize("make", STRUCTURES.values(), ids=STRUCTURES)
def test_structure(make):
    recording = pc.record(pipeline(make, permutation(N)))
    assert recording.epochs[0].sizes.tolist() == [12, 12, 12, 12, 12, 2]
    by_row = [epoch.ids[np.argsort(permutation(N)(n))] for n, epoch in enumerate(recording.epochs)]
    assert len(set(by_row[0])) == N
    assert by_row[0].tolist() == by_row[1].tolist() == by_row[2].tolist()
    assert codes(recording, size=N) == []
    twice = pipeline(make, lambda epoch: np.maximum(permutation(N)(epoch), 1))
    fails("duplicate-samples", pc.assert_epoch_coverage, twice, size=N)


@pytest.mark.parametrize("name", ["zero padding", "other padding", "left padding"])
def test_padded_batches_match_an_unpadded_source(name):
    source = {"ids": TOKENS, "label": Y}
    pc.assert_epoch_coverage(pipeline(STRUCTURES[name], permutation(N)), source=source)


@pytest.mark.parametrize(
    "samples",
    [list(zip(X, Y)), list(range(N)), TEXTS.tolist(), tf.data.Dataset.from_tensor_slices((X, Y))],
    ids=["pairs", "numbers", "strings", "dataset"],
)
def test_samples_are_recognised(samples):
    pc.assert_epoch_coverage(samples, size=N)


def test_batched_false_says_that_arrays_are_samples():
    pc.assert_epoch_coverage(list(X), source=X, batched=False)
    pc.assert_epoch_coverage(TOKENS, size=N, batched=False, key=lambda sample: sample[:3])


def test_fields_that_disagree_or_come_and_go():
    good = {"x": X[:8], "y": Y[:8]}
    for bad, says in [({**good, "y": Y[:7]}, "shape (7,)"), ({"x": X[:8]}, "lost batch['y']")]:
        found = fails("bad-shape", pc.assert_healthy, [good, good, bad], role="eval")
        assert (found.step, says in found.message) == (3, True)


def test_no_batch_is_kept():
    alive = []

    def epoch():
        for seed in range(30):
            batch = table(8, seed)[0]
            alive.append(weakref.ref(batch))
            assert sum(ref() is not None for ref in alive) <= 2
            yield batch

    pc.assert_epoch_coverage(epoch, size=240)
    gc.collect()
    assert not any(ref() is not None for ref in alive)
