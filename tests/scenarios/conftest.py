import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def no_global_seed():
    """A global seed would turn the unseeded shuffles here into seeded ones."""
    tf.random.set_seed(None)
