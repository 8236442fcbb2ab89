"""Leakage where equal samples do not show it, or do not mean it."""

import re
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import pipeline_checks as pc
from fixtures.files import write_image_folders
from tests.support import batches, codes, fails, table

X, Y = table(300)
IMAGES = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8)


def noisy(dataset):
    draws = tf.random.Generator.from_seed(0)
    return dataset.map(lambda x, y: (x + draws.normal(tf.shape(x), stddev=0.3), y))


def train(rows):
    return noisy(rows.shuffle(300, seed=0)).batch(20)


def sliced(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays)


def leakage(training, validation):
    report = pc.audit(training, validation=validation)
    return [each for each in (*report.findings, *report.unchecked) if each.code == "leakage"]


@pytest.mark.parametrize(
    "split",
    [
        lambda start: (sliced(X[:200], Y[:200]), sliced(X[start:], Y[start:])),
        lambda start: (sliced(X, Y).take(200), sliced(X, Y).skip(start)),
    ],
    ids=["arrays", "take and skip"],
)
def test_source_rows_decide(split):
    first, second = split(197)
    found = fails("leakage", pc.assert_disjoint, train(first), second.batch(20))
    assert "3 of the 103 source rows" in found.message
    assert re.search("Shared: source row (197|0, which there is row 197);", found.message)
    first, second = split(200)
    assert leakage(train(first), second.batch(20)) == []


def test_indices_decide_nothing():
    def gathered(x, y):
        return sliced(np.arange(len(x)), y).map(lambda at, label: (tf.gather(x, at), label))

    first, second = gathered(X[:200], Y[:200]), gathered(X[200:], Y[200:])
    (open_question,) = leakage(train(first), second.batch(20))
    assert isinstance(open_question, pc.Unchecked)


def test_names_that_are_no_files_decide_nothing():
    def named(x, y):
        names = sliced([f"{at}.png" for at in range(len(x))], np.arange(len(x)))
        return names.map(lambda _, at: (tf.gather(x, at), tf.gather(y, at)))

    (open_question,) = leakage(train(named(X[:200], Y[:200])), named(X[200:], Y[200:]).batch(20))
    assert isinstance(open_question, pc.Unchecked)


def test_simple_rows_that_agree_by_chance_are_no_leakage():
    answers = np.random.default_rng(0).integers(0, 2, (300, 6)).astype("float32")
    first, second = sliced(answers[:200], Y[:200]), sliced(answers[200:], Y[200:])
    assert leakage(train(first), second.batch(20)) == []


def test_a_placeholder_in_both_splits_is_no_leakage():
    x = X.copy()
    x[::3] = X[0]
    first, second = (x[:200], Y[:200]), (x[200:], Y[200:])
    assert leakage(batches(first), [second]) == []
    x[202] = x[1]
    assert codes(batches(first), validation=[second]) == ["leakage"]


def folder(path, **options):
    options |= {"image_size": (8, 8), "batch_size": 8, "verbose": False}
    return keras.utils.image_dataset_from_directory(path, **options)


@pytest.mark.parametrize(("seed", "leaks"), [(1, False), (2, True)])
def test_keras_split_with_two_seeds(tmp_path, seed, leaks):
    write_image_folders(tmp_path, IMAGES, np.arange(60) % 3)
    first = folder(tmp_path, validation_split=0.3, subset="training", seed=1)
    second = folder(tmp_path, validation_split=0.3, subset="validation", seed=seed)
    assert [type(each) for each in leakage(noisy(first), second)] == [pc.Finding] * leaks


def test_a_file_copied_under_another_name_but_not_blank_ones(tmp_path):
    images = IMAGES.copy()
    images[::10] = 0
    paths = write_image_folders(tmp_path / "train", images[:40], np.arange(40) % 2)
    write_image_folders(tmp_path / "val", images[40:], np.arange(20) % 2)

    def both():
        return noisy(folder(tmp_path / "train", seed=0)), folder(tmp_path / "val", shuffle=False)

    pc.assert_disjoint(*both())
    shutil.copy(paths[3], tmp_path / "val/class_1/copy.png")
    assert "1 of the 21 source rows" in fails("leakage", pc.assert_disjoint, *both()).message


@pytest.mark.parametrize(("start", "leaks"), [(40, False), (38, True)])
def test_flows(start, leaks):
    flows = tf.keras.preprocessing.image.ImageDataGenerator
    first = flows(rotation_range=30).flow(IMAGES[:40], np.arange(40) % 2, batch_size=8, seed=0)
    second = flows().flow(IMAGES[start:], np.arange(start, 60) % 2, batch_size=8, shuffle=False)
    assert [type(each) for each in leakage(first, second)] == [pc.Finding] * leaks
