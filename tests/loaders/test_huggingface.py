import subprocess
import sys

import datasets
import numpy as np
import pytest
from torch.utils import data

import pipeline_checks as pc
from pipeline_checks.loaders import adapter_for
from tests.support import failure

X = np.random.default_rng(0).random((60, 6))


@pytest.fixture(scope="module")
def table():
    return datasets.Dataset.from_dict({"x": X.tolist(), "text": [f"row {i}" for i in range(60)]})


def stream(table):
    return table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=60)


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_rows_are_samples_and_batches_are_batches(table, form):
    pc.assert_epoch_coverage(table.with_format(form))
    pc.assert_epoch_coverage(lambda: table.with_format(form).iter(8), size=60)
    with failure("missing-samples", "56 of the 60"):
        pc.assert_epoch_coverage(lambda: table.with_format(form).iter(8, True), size=60)


def test_batch_makes_batches(table):
    pc.assert_batch_size(table.batch(10), 10)
    pc.assert_batch_size(table.to_iterable_dataset().batch(10), 10)


def test_a_stream_reshuffles_only_on_set_epoch(table, blamed):
    rows = stream(table)
    loader = data.DataLoader(rows.with_format("numpy"), 10)
    assert blamed(rows) == blamed(loader) == [("frozen-shuffle", "IterableDataset")]
    assert blamed(lambda epoch: rows.set_epoch(epoch) or rows, size=60) == []


def test_a_split_after_the_shuffle_leaks(table):
    def by_epoch(rows):
        return lambda epoch: rows.set_epoch(epoch) or rows

    with failure("leakage"):
        pc.assert_disjoint(by_epoch(stream(table).skip(20)), by_epoch(stream(table).take(20)))
    split = table.train_test_split(20, seed=0)
    pc.assert_disjoint(by_epoch(stream(split["train"])), split["test"])


def test_a_dict_of_splits_is_refused(table):
    with pytest.raises(TypeError, match="DatasetDict is not a pipeline"):
        pc.assert_healthy(table.train_test_split(20, seed=0))


def test_the_api_is_where_it_was(table):
    found = adapter_for(table).describe()
    assert (found.stages, found.size, found.batched) == (("Dataset",), 60, False)
    assert adapter_for(stream(table)).describe().suspects


def test_the_verdict_stands_when_the_api_has_moved(table, blamed):
    class Changed(datasets.IterableDataset):
        def __init__(self):
            """It has none of the attributes of its base."""

        def __iter__(self):
            return table.iter(10)

    assert not adapter_for(Changed()).structure.stages
    assert blamed(Changed(), size=60, role="eval") == []
    assert blamed(Changed(), size=70, role="eval") == [("missing-samples", None)]


def test_a_users_own_module_named_datasets(tmp_path, pytestconfig):
    (tmp_path / "datasets.py").write_text("class Dataset(list): pass\nIterableDataset = None\n")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "import datasets, pipeline_checks as pc\n"
        "print(pc.record(datasets.Dataset([[1, 2], [3, 4]]), epochs=1))"
    )
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True, timeout=300)
    assert "2 batches, 4 samples" in output
