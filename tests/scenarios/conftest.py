import contextlib

import pytest
import tensorflow as tf
import torch

import pipeline_checks as pc


@pytest.fixture(autouse=True)
def no_global_seed():
    """A global seed would turn the unseeded shuffles here into seeded ones."""
    tf.random.set_seed(None)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fails():
    """`with fails(code, *phrases):` expects a finding of that code that says all the phrases."""

    @contextlib.contextmanager
    def fails(code, *phrases):
        with pytest.raises(pc.PipelineAssertionError) as failure:
            yield failure
        said = [str(finding) for finding in failure.value.findings if finding.code == code]
        assert said, f"no {code} in:\n{failure.value}"
        for phrase in phrases:
            assert phrase in "\n".join(said)

    return fails
