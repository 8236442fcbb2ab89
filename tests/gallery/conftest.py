import numpy as np
import pytest
import tensorflow as tf
import torch


@pytest.fixture(autouse=True)
def global_generators(request):
    """Seed the generators that transforms draw from by default, and put them back afterwards."""
    seed = request.getfixturevalue("seed") if "seed" in request.fixturenames else 0
    tf.random.set_seed(None)  # with a global seed, random ops in map() replay each epoch
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        np.random.seed(seed)
        yield
    np.random.set_state(numpy_state)
