"""Delivery to a device. Tests with the `gpu` marker skip where there is none."""

import collections
import dataclasses
import time

import numpy as np
import pytest

import pipeline_checks as pc
from pipeline_checks.loaders import devices
from pipeline_checks.loaders.dispatch import tensor_of

X = np.arange(24, dtype="float32").reshape(8, 3)
Pair = collections.namedtuple("Pair", "x words")


@dataclasses.dataclass(frozen=True)
class Batch:
    pair: Pair
    more: dict


TWO_CPUS = {
    "tensorflow": """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
rows = {"x": x.astype("int32"), "text": ["a"] * 8}
native = lambda: tf.data.Dataset.from_tensor_slices(rows).batch(4)
""",
    "jax": """
import os
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
import jax
native = lambda: [{"x": jax.numpy.asarray(part), "text": ["a"] * 4} for part in np.split(x, 2)]
""",
}


@pytest.mark.parametrize("framework", TWO_CPUS)
def test_batches_reach_a_second_logical_device(pytester, framework):
    pytest.importorskip(framework)
    script = f"""
import numpy as np
x = np.arange(24, dtype="float32").reshape(8, 3)
{TWO_CPUS[framework]}
import pipeline_checks as pc
from pipeline_checks.loaders import tensor_of

seen = set()
variants = {{"native": native, "numpy": [{{"x": x[:4], "text": np.array(["a"] * 4)}}]}}
result = pc.compare(
    variants, step=lambda batch: seen.add(tensor_of(batch["x"]).device), device="cpu:1",
    same_data=False, max_seconds=0.01,
)
print(*seen, *(timing.device for timing in result.values()))
try:
    pc.compare({{"a": [["text"]], "b": [["text"]]}}, device="cpu:1")
except ValueError as error:
    print(error)
"""
    result = pytester.runpython(pytester.makepyfile(script))
    result.stdout.fnmatch_lines(["cpu:1 cpu:1 cpu:1", "no part of a batch reached cpu:1*"])


def test_delivery_keeps_the_structure_and_leaves_text_alone():
    torch = pytest.importorskip("torch")
    words = np.array(["a", "b"])
    batch = Batch(Pair(X[::-1], words), collections.OrderedDict(y=[torch.ones(2), None, 3]))
    moved = devices.Destination("cpu:0").deliver(batch)
    assert torch.equal(moved.pair.x, torch.tensor(X[::-1].copy()))
    assert moved.pair.words is words
    assert type(moved.more) is collections.OrderedDict
    assert moved.more["y"][1:] == [None, 3]
    assert isinstance(batch.pair.x, np.ndarray)


def test_a_device_that_is_not_there_is_never_timed_on_the_cpu():
    pytest.importorskip("tensorflow")
    with pytest.raises(ValueError, match="no gpu:99 is visible to .*tensorflow"):
        pc.compare({"a": [X], "b": [X]}, device="gpu:99")


def test_an_object_with_its_own_to_moves_itself_and_the_original_stays():
    torch = pytest.importorskip("torch")

    class Graph:
        device = None

        def to(self, device):
            self.device = device  # in place, as PyTorch Geometric does
            return self

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    graph = Graph()
    moved = devices.Destination("cpu:0").deliver({"packed": packed, "graph": graph})
    assert type(moved["packed"]) is type(packed)
    assert (moved["graph"].device, graph.device) == ("cpu", None)


@pytest.mark.parametrize("returns", [True, False], ids=["returned", "kept in a model"])
def test_work_that_jax_has_only_queued_is_waited_for(returns):
    jax = pytest.importorskip("jax")
    square, outputs = jax.numpy.ones((700, 700)), []
    work = jax.jit(lambda a: a @ a @ a @ a @ a)
    done = []

    def batches():
        done.extend(output.is_ready() for output in outputs[-1:])
        return [X]

    def step(batch):
        outputs[:] = [work(square)]
        return outputs if returns else None

    pc.compare({"a": batches, "b": batches}, step=step, max_seconds=0.01)
    assert done
    assert all(done)


def test_the_fixture_spells_the_device_for_each_framework(pipeline_device):
    jax = pytest.importorskip("jax")
    assert pipeline_device.jax in jax.devices("cpu")


def on_gpu(framework):
    """Batches of that framework on the host, and a step that keeps the GPU busy for a while."""
    api = pytest.importorskip(framework)
    if framework == "torch" and api.cuda.is_available():
        big = api.ones(4096, 4096, device="cuda")
        return [api.from_numpy(X)], lambda: big @ big, lambda out: out[0, 0].item()
    if framework == "tensorflow" and api.config.list_physical_devices("GPU"):
        big = api.ones((4096, 4096))
        batches = api.data.Dataset.from_tensors(X)
        return batches, lambda: big @ big, lambda out: out[0, 0].numpy()
    if framework == "jax" and api.default_backend() == "gpu":
        big, host = api.numpy.ones((4096, 4096)), api.devices("cpu")[0]
        return [api.device_put(X, host)], lambda: big @ big, lambda out: out[0, 0].item()
    return pytest.skip(f"{framework} sees no GPU")


@pytest.mark.gpu
def test_a_packed_sequence_keeps_its_sizes_on_the_host(pipeline_benchmark):
    on_gpu("torch")
    import torch

    def step(batch):
        assert (batch.data.device.type, batch.batch_sizes.device.type) == ("cuda", "cpu")

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
    assert pipeline_benchmark([packed], step=step).device.startswith("gpu:0")


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_gpu_run_delivers_to_the_gpu_and_waits_for_it(pipeline_benchmark, framework):
    batches, work, fetch = on_gpu(framework)

    def step(batch):
        assert tensor_of(batch).device == "gpu:0"
        return [work() for _ in range(10)]

    timing = pipeline_benchmark(batches, step=step)
    waited = []
    for _ in range(5):
        start = time.perf_counter()
        fetch([work() for _ in range(10)][-1])
        waited.append(time.perf_counter() - start)
    assert timing.device.startswith("gpu:0 (")
    assert timing.seconds > min(waited) / 3
