"""DataLoaders that are too big to read: all their ids, and a sample of their values."""

import shutil

import numpy as np
import pytest

import pipeline_checks as pc
from pipeline_checks.api import sampling
from pipeline_checks.checks.leakage import references
from tests.budget.slow import (
    HELD_OUT,
    LEAKED,
    ROWS,
    SECONDS,
    SIZE,
    audit,
    found,
    label_of,
    load,
    open_questions,
)

torch = pytest.importorskip("torch")
data = torch.utils.data


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Rows(data.Dataset):
    def __init__(self, rows=ROWS, noise=0.0):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return torch.from_numpy(load(row)) + self.noise * torch.randn(24), label_of(row)


def loader(dataset=None, **more):
    more.setdefault("shuffle", "sampler" not in more)
    return data.DataLoader(Rows(noise=0.1) if dataset is None else dataset, 32, **more)


def held_out(dataset):
    return loader(dataset, shuffle=False)


def test_a_healthy_loader_with_workers_is_decided():
    report = audit(loader(num_workers=1, drop_last=True), validation=held_out(Rows(HELD_OUT)))
    assert (found(report), open_questions(report)) == ([], set())
    assert "without running Rows.__getitem__" in report.notes[0]


def ranks(*numbers, set_epoch=True):
    def of(rank):
        each = loader(Rows(), sampler=data.DistributedSampler(Rows(), 2, rank))
        return (lambda epoch: each.sampler.set_epoch(epoch) or each) if set_epoch else each

    return {"shards": [of(rank) for rank in numbers]}


class Folded(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index % 100 * 96)


class Corrupt(Rows):
    def __getitem__(self, index):
        if index > 8_000:
            raise OSError("truncated")
        return super().__getitem__(index)


WEIGHTS = 1.0 + label_of(ROWS)
CASES = {
    "ranks": (lambda: ranks(0, 1), []),
    "weights": (
        lambda: {"pipeline": loader(sampler=data.WeightedRandomSampler(WEIGHTS, SIZE))},
        [],
    ),
    "a subset": (lambda: {"pipeline": loader(data.Subset(Rows(), ROWS[::-1][:8_000]))}, []),
    "no set_epoch": (lambda: ranks(0, 1, set_epoch=False), ["frozen-shuffle"]),
    "one rank twice": (lambda: ranks(0, 0), ["shard-overlap"]),
    "no shuffle": (lambda: {"pipeline": loader(shuffle=False)}, ["unshuffled"]),
    "replacement": (
        lambda: {"pipeline": loader(sampler=data.RandomSampler(ROWS, replacement=True))},
        ["duplicate-samples"],
    ),
    "an error far into the data": (
        lambda: {"pipeline": held_out(Corrupt()), "role": "eval"},
        ["pipeline-error"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_audit(name):
    build, expected = CASES[name]
    report = audit(**build())
    assert found(report) == expected
    assert expected or not open_questions(report)


def test_indices_that_share_a_sample_leave_a_question():
    assert open_questions(audit(loader(Folded()))) == {"duplicate-samples"}


def test_three_leaked_samples_are_found():
    whole = Rows(np.r_[ROWS, HELD_OUT], noise=0.1)
    for train, validation in (
        (Rows(noise=0.1), Rows(LEAKED)),
        (data.Subset(whole, ROWS), data.Subset(whole, LEAKED)),
    ):
        report = audit(loader(train), validation=held_out(validation))
        assert report.findings[0].message.startswith("3 of the 2,403 source rows")


class Files(Rows):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        row = int(self.paths[index].read_text())
        return load(row), row % 7


def test_a_file_copied_into_another_folder_is_found_by_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(references, "_MOST_FILES", 100)
    for folder, rows in (("train", range(2000)), ("validation", range(2000, 2040))):
        (tmp_path / folder).mkdir()
        for number, row in enumerate(rows):  # each folder numbers its files from 0
            (tmp_path / folder / f"{number}.txt").write_text(f"{row:040}")

    def report():
        train, validation = (Files(sorted(each.iterdir())) for each in sorted(tmp_path.iterdir()))
        return audit(loader(train), validation=held_out(validation))

    healthy = report()
    assert (found(healthy), open_questions(healthy)) == ([], set())
    shutil.copy(tmp_path / "train/777.txt", tmp_path / "validation")
    assert f"{tmp_path}/validation/777.txt" in report().findings[0].message


def test_ids_are_not_trusted_if_the_dataset_ignores_them():
    class Drawn(Rows):
        def __getitem__(self, _):
            return super().__getitem__(int(torch.randint(100, ())) * 96)

    report = audit(loader(Drawn(), shuffle=False))
    assert "unshuffled" not in [finding.code for finding in report.findings]
    assert "missing-samples" in open_questions(report)


def test_a_collate_function_could_drop_samples():
    collating = loader(collate_fn=lambda samples: data.default_collate(samples))
    assert open_questions(audit(collating)) == {"missing-samples"}
    with pytest.raises(pc.PipelineAssertionError, match="undecided.*collate_fn could drop"):
        pc.assert_epoch_coverage(collating, max_seconds=SECONDS)


def test_a_loader_that_accelerate_has_prepared():
    accelerate = pytest.importorskip("accelerate")
    report = audit(accelerate.data_loader.prepare_data_loader(loader(), use_seedable_sampler=True))
    assert (found(report), open_questions(report)) == ([], set())
    assert "random sample" in report.notes[0]


def seeded_loader(seed):
    return loader(Rows(), generator=torch.Generator().manual_seed(seed))


def test_single_assertions_pass_and_say_what_was_read(caplog):
    pc.assert_shuffle_differs_per_epoch(loader(), max_seconds=SECONDS)
    assert "The ids of all 9,600 samples were read" in caplog.text
    pc.assert_well_shuffled(loader(), max_seconds=SECONDS)
    pc.assert_stable(held_out(Rows()), max_seconds=SECONDS)
    pc.assert_batch_size(loader(), 32, max_seconds=SECONDS)
    pc.assert_reproducible(lambda: seeded_loader(0), max_seconds=SECONDS)


@pytest.mark.parametrize(
    ("code", "assertion"),
    [
        ("unshuffled", lambda **more: pc.assert_well_shuffled(held_out(Rows()), **more)),
        ("unstable-eval", lambda **more: pc.assert_stable(held_out(Rows(noise=0.1)), **more)),
        ("leakage", lambda **more: pc.assert_disjoint(loader(), held_out(Rows(LEAKED)), **more)),
        ("irreproducible", lambda **more: pc.assert_reproducible(lambda: loader(Rows()), **more)),
        (
            "frozen-augmentation",
            lambda **more: pc.assert_augmentation_varies(loader(Rows()), **more),
        ),
        ("shard-overlap", lambda **more: pc.assert_shards_partition(**ranks(1, 1), **more)),
    ],
)
def test_single_assertions_fail(code, assertion, monkeypatch):
    if code == "frozen-augmentation":  # fewer samples could all miss a rare transform
        monkeypatch.setattr(sampling, "_MOST_SAMPLES", 1024)
    with pytest.raises(pc.PipelineAssertionError) as failure:
        assertion(max_seconds=SECONDS)
    assert failure.value.findings[0].code == code
