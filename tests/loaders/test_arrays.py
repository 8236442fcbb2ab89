"""Batches of JAX arrays, data frames and HDF5 slices."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pipeline_checks as pc
from tests.support import failure

X = np.random.default_rng(0).random((60, 6), np.float32)
Y = np.arange(60) % 3
STARTS = range(0, 60, 10)


def jax_epoch(seed):
    order = np.asarray(jax.random.permutation(jax.random.key(seed), 60)).reshape(6, 10)
    return [{"x": jnp.asarray(X[chosen]), "y": jnp.asarray(Y[chosen])} for chosen in order]


def test_a_jax_key_that_is_never_split(blamed):
    assert blamed(lambda: jax_epoch(0)) == [("frozen-shuffle", None)]
    assert blamed(jax_epoch, source={"x": X, "y": Y}) == []


def test_the_device_of_jax_arrays():
    with jax.default_device(jax.devices("cpu")[0]):
        batches = jax_epoch(0)
    pc.assert_on_device(batches, "cpu:0")
    with failure("wrong-device", "batch['x'] is on cpu:0"):
        pc.assert_on_device(batches, "gpu")


@pytest.mark.parametrize(
    "make",
    [lambda: jnp.asarray(X, jnp.bfloat16), lambda: jax.random.split(jax.random.key(0), 60)],
    ids=["bfloat16", "keys"],
)
def test_jax_types_that_numpy_lacks(make):
    rows = make()
    pc.assert_epoch_coverage([rows[:30], rows[30:]], size=60)
    with failure("duplicate-samples"):
        pc.assert_epoch_coverage([rows[:30], rows[:30]], size=60)


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "x": X[:, 0],
            "name": [f"row {i}" for i in range(60)],
            "kind": pd.Categorical(Y),
            "day": pd.date_range("2020-01-01", periods=60),
            "local": pd.date_range("2020-01-01", periods=60, tz="UTC"),
            "count": pd.array([None, *range(59)], "Int64"),
            "flag": pd.array([None, *(Y[1:] > 0)], "boolean"),
        }
    )


def test_the_index_of_a_frame_is_no_part_of_a_sample(frame):
    def epoch(number):
        shuffled = frame.sample(frac=1, random_state=number, ignore_index=True)
        return [shuffled.iloc[at : at + 10] for at in STARTS]

    pc.assert_epoch_coverage(epoch, source=frame)
    pc.assert_healthy(epoch, size=60, allow_nan=["count", "flag"])


def test_loc_includes_the_end_of_its_slice(frame):
    with failure("duplicate-samples", "step 1 and step 2"):
        pc.assert_epoch_coverage([frame.loc[at : at + 10] for at in STARTS], source=frame)


def test_a_column_is_named_in_a_finding(frame):
    frame.loc[33, "x"] = np.nan
    with failure("non-finite", "batch['x']", "step 4"):
        pc.assert_healthy([frame[["x", "name"]].iloc[at : at + 10] for at in STARTS], role="eval")


def test_series_and_columns_of_one_name():
    x, y = pd.DataFrame(X, columns=list("aabbcc")), pd.Series(Y)
    batches = [(x.iloc[at : at + 10], y.iloc[at : at + 10]) for at in STARTS]
    pc.assert_epoch_coverage(batches, source=(x, y))


@pytest.fixture
def hdf5(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"], file["y"] = X, Y
        yield file


def test_hdf5_datasets_serve_as_the_source(hdf5):
    def batches(width):
        return [(hdf5["x"][at : at + width], hdf5["y"][at : at + width]) for at in STARTS]

    pc.assert_epoch_coverage(batches(10), source=(hdf5["x"], hdf5["y"]))
    with failure("missing-samples", "54 of the 60", "9, 19"):
        pc.assert_epoch_coverage(batches(9), source=(hdf5["x"], hdf5["y"]))


def test_hdf5_groups_as_batches(hdf5):
    for at in STARTS:
        hdf5[f"batches/{at}/x"], hdf5[f"batches/{at}/y"] = X[at : at + 10], Y[at : at + 10]
    pc.assert_epoch_coverage(hdf5["batches"].values(), source={"x": X, "y": Y})


def test_hdf5_indices_that_are_sorted_for_the_features_only(hdf5):
    def batches(arrange):
        order = np.random.default_rng(0).permutation(60).reshape(6, 10)
        return [(hdf5["x"][np.sort(chosen)], Y[arrange(chosen)]) for chosen in order]

    pc.assert_aligned(batches(np.sort), source=(X, Y))
    with failure("misaligned"):
        pc.assert_aligned(batches(np.asarray), source=(X, Y))
