"""Random pipelines with at most one planted fault, judged against a plain reference.

PROPERTY_EXAMPLES sets how many examples each property gets.
"""

import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings, strategies as st

import pipeline_checks as pc
from pipeline_checks.checks import chance
from pipeline_checks.checks.tally import tally
from tests.support import codes

seeded = settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 60)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
LEAVES = {
    "floats": lambda rng, n: rng.normal(size=(n, 5)).astype("float32"),
    "image": lambda rng, n: rng.integers(0, 256, (n, 4, 4, 3), dtype="uint8"),
    "text": lambda rng, n: np.array([rng.bytes(20).hex() for _ in range(n)], object),
    "ragged": lambda rng, n: [rng.integers(1, 10**6, rng.integers(8, 14)) for _ in range(n)],
    "class": lambda rng, n: rng.integers(0, 3, n),
    "flags": lambda rng, n: rng.random((n, 2)) < 0.5,
}
TELLING = ["floats", "image", "text", "ragged"]
NESTS = [
    tuple,
    lambda leaves: {f"f{i}": leaf for i, leaf in enumerate(leaves)},
    lambda leaves: ({"first": leaves[0], "none": None}, tuple(leaves[1:])),
    lambda leaves: {"all": tuple(leaves), "task": "constant"},
]
FAULTS = {
    "lose": lambda order, at, _: np.delete(order, order == at),
    "repeat": lambda order, at, _: np.r_[order, at],
    "replace": lambda order, at, _: np.where(order == at, (at + 1) % len(order), order),
    "freeze": lambda order, at, first: first,
    None: lambda order, at, _: order,
}


def verdict(assertion, *args, **kwargs):
    try:
        assertion(*args, **kwargs)
    except pc.PipelineAssertionError as error:
        return error.findings[0].code
    return None


@st.composite
def pipelines(draw, telling):
    n, size, seed = draw(st.integers(4, 90)), draw(st.integers(1, 20)), draw(st.integers(0, 2**32))
    kinds = [draw(st.sampled_from(TELLING if telling else list(LEAVES)))]
    kinds += draw(st.lists(st.sampled_from(list(LEAVES)), max_size=3))
    nest, fault = draw(st.sampled_from(NESTS)), draw(st.sampled_from(list(FAULTS)))
    pad, at = draw(st.sampled_from([None, 0])), draw(st.integers(0, n - 1))
    leaves = [LEAVES[kind](np.random.default_rng([seed, i]), n) for i, kind in enumerate(kinds)]

    def order(epoch):
        this, first = (np.random.default_rng([seed, 9, e]).permutation(n) for e in (epoch, 0))
        return FAULTS[fault](this, at, first)

    def cut(leaf, rows):
        if not isinstance(leaf, list):
            return leaf[rows]
        picked = [leaf[row] for row in rows]
        width = max(map(len, picked))
        return picked if pad is None else np.stack([np.pad(p, (0, width - len(p))) for p in picked])

    def epoch(epoch):
        rows = order(epoch)
        for start in range(0, len(rows), size):
            yield nest([cut(leaf, rows[start : start + size]) for leaf in leaves])

    samples = [repr([np.asarray(leaf[row]).tolist() for leaf in leaves]) for row in range(n)]
    note(f"{n=} {size=} {kinds=} nest={NESTS.index(nest)} {pad=} {fault=}")
    return epoch, nest(leaves), samples, order, fault


@seeded
@given(pipelines(telling=False))
def test_coverage_agrees_with_a_counter(drawn):
    pipeline, source, samples, order, _ = drawn
    got, due = Counter(samples[row] for row in order(0)), Counter(samples)
    expected = "duplicate-samples" if got - due else "missing-samples" if due - got else None
    assert verdict(pc.assert_epoch_coverage, pipeline, source=source, batched=True) == expected


@seeded
@given(pipelines(telling=True))
def test_the_audit_names_the_planted_fault(drawn):
    pipeline, source, samples, order, fault = drawn
    stored = order(0).tolist() == list(range(len(samples)))
    expected = {
        "lose": ["missing-samples"],
        "repeat": ["duplicate-samples"],
        "replace": ["duplicate-samples"],
        "freeze": ["unshuffled" if stored else "frozen-shuffle"],
        None: [],
    }
    assert codes(pipeline, source=source, batched=True) == expected[fault]


@pytest.mark.framework
@settings(seeded, max_examples=seeded.max_examples // 5)
@given(
    st.integers(8, 200),
    st.integers(2, 16),
    st.permutations(["shuffle", "cache", "batch", "prefetch"]),
    st.integers(1, 1000),
)
def test_any_order_of_tf_data_stages(n, size, stages, seed):
    import tensorflow as tf

    n += 2 * size
    dataset = tf.data.Dataset.from_tensor_slices(np.random.default_rng(seed).normal(size=(n, 4)))
    for stage in stages:
        given = {"shuffle": (n, seed), "cache": (), "batch": (size,), "prefetch": (1,)}[stage]
        dataset = getattr(dataset, stage)(*given)
    at = stages.index
    expected = ["frozen-batches"] if at("batch") < at("shuffle") else []
    assert codes(dataset) == (["frozen-shuffle"] if at("shuffle") < at("cache") else expected)


@seeded
@given(st.lists(st.integers(0, 9)), st.lists(st.integers(0, 9)))
def test_tally_agrees_with_a_counter(got, due):
    counts = tally(np.array(got, "uint64"), np.array(due, "uint64"))
    assert Counter(due[row] for row in counts.missing.first) == Counter(due) - Counter(got)
    surplus = [got[at] for at in (*counts.repeated.first, *counts.unknown.first)]
    assert Counter(surplus) == Counter(got) - Counter(due)
    assert counts.distinct == len(set(got))


def test_evidence_is_a_true_bound():
    rng, groups = np.random.default_rng(0), np.arange(24) // 6
    evidence = np.array([chance.of_clusters(rng.permutation(24) % 3, groups) for _ in range(3000)])
    for odds in (3, 10, 100):
        assert (evidence > np.log(odds)).mean() <= 1 / odds
    assert chance.of_clusters(np.arange(96) // 32, np.arange(96) // 8) > chance.CONVINCING
