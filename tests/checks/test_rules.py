"""Narrow rules, each beside the sound design that it must tell from the fault."""

import numpy as np
import pytest
from scipy import ndimage

import pipeline_checks as pc
from pipeline_checks.loaders.models import ModelFacts
from tests.support import batches, codes, table

X, Y = table(400)


@pytest.mark.parametrize("kind", ["uint16", "uint32"])
def test_token_ids_that_were_stored_in_16_bits(kind):
    tokens = np.random.default_rng(0).integers(0, 128_000, (800, 32)).astype(kind).astype("int64")
    found = codes(({"input_ids": tokens},), batch_size=20, model=ModelFacts(vocabulary=128_000))
    assert found == ["overflow"] * (kind == "uint16")


@pytest.mark.parametrize("swaps", [False, True])
def test_mirrored_landmarks_must_change_sides(swaps):
    rng = np.random.default_rng(0)
    pictures = ndimage.gaussian_filter(rng.random((120, 48, 48, 1)), (0, 2, 2, 0))
    face = np.array([[14, 14], [34, 14], [24, 24], [17, 35], [31, 35]]) + rng.normal(
        0, 0.3, (120, 5, 2)
    )
    points = face + rng.uniform(-6, 6, (120, 1, 2))

    def epoch():
        flips, order = rng.random(120) < 0.5, rng.permutation(120)
        mirrored = (points * [-1, 1] + [47, 0])[:, [1, 0, 2, 4, 3] if swaps else slice(None)]
        image = np.where(flips[:, None, None, None], pictures[:, :, ::-1], pictures)
        landmarks = np.where(flips[:, None, None], mirrored, points)
        for rows in np.split(order, 10):
            yield {"image": image[rows], "landmarks": landmarks[rows], "number": rows}

    report = pc.audit(epoch, key=lambda batch: batch["number"])
    assert [each.code for each in report.warnings] == ["augmented-apart"] * (not swaps)
    assert not report.findings


def test_a_counter_after_the_shuffle_is_not_taken_for_an_id():
    def numbered(epoch):
        for at, (x, y) in enumerate(batches((X, Y))(epoch)):
            noise = np.random.default_rng([epoch, at]).normal(size=x.shape)
            yield {"count": np.arange(20 * at, 20 * at + 20), "x": x, "noise": noise, "label": y}

    assert codes(numbered) == []


@pytest.mark.parametrize("in_turns", [True, False])
def test_labels_that_take_turns_say_nothing_of_the_order(in_turns):
    """A balanced sampler gives one of each class in turn, while the samples behind them change."""
    labels = np.arange(400) % 4 if in_turns else Y

    def balanced(epoch):
        rng = np.random.default_rng(epoch)
        return list(zip(np.split(rng.normal(size=(400, 8)), 20), np.split(labels, 20)))

    assert codes(balanced) == ([] if in_turns else ["frozen-shuffle"])
