"""Scenarios 7 and 9: JPEG pairs and `.npy` shards, read mostly through TF1 sessions."""

import pytest

import pipeline_checks as pc
from fixtures.scenarios import jpeg_pairs, npy_shards
from tests.support import failure


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return jpeg_pairs.write(tmp_path_factory.mktemp("pairs"))


def pairs(paths, *, seed=None, apart=False):
    reader = jpeg_pairs.Reader(paths, seed=seed)
    fetches = reader.fetch_apart if apart else reader.pair
    return pc.from_session(
        reader.session, fetches, initializer=reader.initializer, feed_dict=reader.feed
    )


def test_07_fixed_seed_repeats_the_order(paths):
    with failure("frozen-shuffle", "96 samples"):
        pc.assert_shuffle_differs_per_epoch(pairs(paths, seed=42))
    pc.assert_shuffle_differs_per_epoch(pairs(paths))


def test_07_two_runs_part_the_pairs(paths):
    source = jpeg_pairs.decoded(paths)
    with failure("misaligned", "48 of the 48"):
        pc.assert_aligned(pairs(paths, apart=True), source=source)
    pc.assert_aligned(pairs(paths), source=source)


def test_07_two_runs_a_step_run_out_half_way(paths):
    with failure("runs-out", "6 of its 12 steps"):
        pc.assert_no_out_of_range(pairs(paths, apart=True), steps_per_epoch=12, epochs=2)
    pc.assert_no_out_of_range(pairs(paths), steps_per_epoch=12, epochs=2)


def test_07_new_iterator_each_epoch_grows_the_graph(paths):
    with failure("graph-growth", "epoch 2", "epoch 3", "IteratorV2"):
        pc.assert_no_graph_growth(jpeg_pairs.Reader(paths).run_epoch_with_new_iterator)
    pc.assert_no_graph_growth(jpeg_pairs.Reader(paths).run_epoch)


def test_07_file_list_baked_into_the_graph(paths):
    with failure("graph-growth", "Large constants", "(96, 2)", "placeholder"):
        pc.assert_no_graph_growth(jpeg_pairs.Reader(paths).run_epoch_with_baked_paths)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """240 samples, or 167 MB."""
    paths = npy_shards.write(tmp_path_factory.mktemp("shards"), 24)
    yield paths
    for path in paths:
        path.unlink()


def test_09_loading_every_shard_takes_too_much_memory(shards):
    with failure("too-much-memory", "limit is 100.0 MiB"):
        pc.assert_memory_bounded(npy_shards.load_everything(shards), max_bytes=100 * 2**20)
    pc.assert_memory_bounded(npy_shards.shard_by_shard(shards), max_bytes=100 * 2**20)


def test_09_queue_ends_at_once_for_want_of_its_epoch_counter(shards):
    def check(initialize_locals):
        queue = npy_shards.Queue(shards[:2])
        chosen = queue.local_initializer if initialize_locals else queue.global_initializer
        batches = pc.from_session(queue.session, queue.batch, initializer=chosen)
        pc.assert_epoch_coverage(batches, size=20, epochs=1)

    with failure("pipeline-error", "limit_epochs/epochs", "local_variables_initializer"):
        check(initialize_locals=False)
    check(initialize_locals=True)


def test_09_ops_added_for_each_shard(shards):
    with failure("graph-growth", "4 Mean", "(10, 200, 870)"):
        pc.assert_no_graph_growth(npy_shards.ShardLoop(shards[:2]).run_epoch_with_ops_per_shard)
    pc.assert_no_graph_growth(npy_shards.ShardLoop(shards[:2]).run_epoch)


@pytest.mark.cpu
@pytest.mark.gpu
def test_09_three_formats_deliver_the_same_samples(pipeline_benchmark, shards, tmp_path):
    variants = npy_shards.variants(shards[:2], tmp_path)
    result = pipeline_benchmark.compare(variants, "shards", max_seconds=0.3)
    counted = {name: (timing.samples, timing.batches) for name, timing in result.items()}
    assert counted == dict.fromkeys(["shards", "generator", "tfrecord"], (20, 4))
