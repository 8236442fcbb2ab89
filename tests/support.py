"""Small pipelines and helpers that many tests share."""

import contextlib

import numpy as np
import pytest

import pipeline_checks as pc


def table(n=200, seed=0, width=6):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, width)).astype("float32"), rng.integers(0, 4, n)


def permutation(n):
    return lambda epoch: np.random.default_rng(epoch).permutation(n)


def batches(arrays, order=None, size=20):
    """A pipeline of the rows `order(epoch)` of `arrays`; by default all, reshuffled."""
    order = order or permutation(len(arrays[0]))

    def epoch(epoch):
        rows = np.asarray(order(epoch))
        for start in range(0, len(rows), size):
            yield tuple(array[rows[start : start + size]] for array in arrays)

    return epoch


@contextlib.contextmanager
def failure(code, *phrases):
    """Expects a failure whose first finding has that code, and says all the phrases."""
    with pytest.raises(pc.PipelineAssertionError) as caught:
        yield caught
    assert caught.value.findings[0].code == code, str(caught.value)
    for phrase in phrases:
        assert phrase in "\n".join(str(f) for f in caught.value.findings if f.code == code)


def fails(code, assertion, *args, **kwargs):
    """`failure` for one call; gives the finding."""
    with failure(code) as caught:
        assertion(*args, **kwargs)
    return caught.value.findings[0]


def codes(*args, **kwargs):
    return [finding.code for finding in pc.audit(*args, **kwargs).findings]
