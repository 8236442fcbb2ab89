"""A pass needs evidence: ids say what was asked for, and content says what came."""

import random
import time

import numpy as np
import pytest

import pipeline_checks as pc
from tests.support import batches, fails, table

data = pytest.importorskip("torch").utils.data


class Rows:
    """`row` chooses the stored row for an index, or None for one that cannot be read."""

    def __init__(self, size, row=lambda index: index, noise=0.0, labelled=True, shown=True):
        stored, self.size = np.random.default_rng(0).normal(size=(size, 8)), size
        self.x = stored if shown else None
        self.load = lambda at: (stored[at] + noise * np.random.normal(size=8), at % 4)
        self.row, self.labelled, self.pause = row, labelled, lambda: None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.pause()
        if (row := self.row(index)) is None:
            return None
        return self.load(row) if self.labelled else self.load(row)[0]


def without_none(samples):
    return data.default_collate([each for each in samples if each is not None])


def refilled(samples):
    good = [each for each in samples if each is not None]
    return data.default_collate((good * len(samples))[: len(samples)])


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0), np.random.seed(0), pytest.importorskip("torch").manual_seed(0)


def planted(seed):
    """A loader that loses or repeats samples in one of several ways, its size, and the way."""
    rng = random.Random(seed)
    size, batch = rng.randrange(100, 600), rng.choice([16, 20, 64])
    bad = set(rng.sample(range(size), rng.choice([1, 2, 5, size // 10])))
    fault = rng.choice(["dropped", "next", "random", "refilled", "listed twice", "sampler"])
    good = [index for index in range(size) if index not in bad]
    substitute = {
        "dropped": lambda _: None,
        "refilled": lambda _: None,
        "next": lambda index: next((each for each in good if each > index), good[0]),
        "random": lambda _: random.choice(good),
    }.get(fault, lambda index: index)
    # Behind augmentation, nothing can show that one sample stood in for another.
    noise = rng.choice([0, 0.05]) if fault in ("dropped", "listed twice", "sampler") else 0
    rows = Rows(size, lambda i: substitute(i) if i in bad else i, noise, shown=rng.random() < 0.7)
    collate = {"dropped": without_none, "refilled": refilled}.get(fault)
    if fault == "sampler":
        return data.DataLoader(rows, batch, sampler=data.SubsetRandomSampler(good)), size, fault
    if fault == "listed twice":
        rows = data.Subset(rows, good + good[: len(bad)])
    return data.DataLoader(rows, batch, shuffle=True, collate_fn=collate), size, fault


@pytest.mark.parametrize("seed", range(80))
def test_a_planted_loss_never_passes(seed):
    loader, size, fault = planted(seed)
    # One sample that stands in for another inside `__getitem__` only shows if it is loaded.
    short = [] if fault in ("next", "random") else [0.002, 0.02]
    budget = {"max_seconds": random.Random(seed).choice([None, 60, *short])}
    with pytest.raises(pc.PipelineAssertionError):
        pc.assert_epoch_coverage(loader, size=size, **budget)
    report = pc.audit(loader, size=size, **budget)
    said = {each.code for each in (*report.findings, *report.warnings, *report.unchecked)}
    assert said & {"missing-samples", "duplicate-samples", "stalls", "undecided"}, str(report)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_dataset_that_ignores_its_index_is_undecided_behind_augmentation(labelled):
    rows = Rows(400, lambda _: random.randrange(400), 0.05, labelled)
    loader = data.DataLoader(rows, 20, shuffle=True)
    assert "key=" in fails("undecided", pc.assert_epoch_coverage, loader).fix
    assert "duplicate-samples" not in pc.audit(loader).checked


def test_augmented_samples_that_resemble_themselves_bear_their_ids_out():
    loader = data.DataLoader(Rows(400, noise=0.3, labelled=False), 20, shuffle=True)
    pc.assert_epoch_coverage(loader)
    assert "duplicate-samples" in pc.audit(loader).checked


def test_rows_that_are_equal_in_the_stored_data_pass():
    rows = Rows(400)
    rows.x[1] = rows.x[5]
    pc.assert_epoch_coverage(data.DataLoader(rows, 20, shuffle=True))


def test_what_a_collate_function_drops_is_counted():
    rows = Rows(3_000, lambda index: index if index % 10 else None, noise=0.05)
    loader = data.DataLoader(rows, 64, shuffle=True, collate_fn=without_none)
    found = fails("missing-samples", pc.assert_healthy, loader, size=3_000)
    assert (found.affected, found.total) == (300, 3_000)


def test_a_spot_check_sees_a_dataset_that_answers_with_the_next_index():
    rows = Rows(100_000, lambda index: index if index % 10 else index + 1)
    rows.pause = lambda: time.sleep(0.0005)
    loader = data.DataLoader(rows, 32, shuffle=True)
    found = fails("duplicate-samples", pc.assert_epoch_coverage, loader, max_seconds=4)
    assert found.message.startswith("in a random sample")


def test_a_stream_that_comes_round_early_lacks_samples():
    x, y = table(400)

    def stream():
        while True:
            yield from batches((x[:300], y[:300]), lambda _: np.random.permutation(300))(0)

    found = fails("missing-samples", pc.assert_healthy, stream(), size=400, steps_per_epoch=20)
    assert (found.affected, found.total) == (100, 400)
