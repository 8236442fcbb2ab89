"""Small pipelines and helpers that many tests share."""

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


def fails(code, assertion, *args, **kwargs):
    """The first finding of an assertion that must fail with `code`."""
    with pytest.raises(pc.PipelineAssertionError) as caught:
        assertion(*args, **kwargs)
    assert caught.value.findings[0].code == code, str(caught.value)
    return caught.value.findings[0]


def codes(*args, **kwargs):
    return [finding.code for finding in pc.audit(*args, **kwargs).findings]
