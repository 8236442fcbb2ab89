"""The table of faults. A report's order, its folding and the manual's table all come from it."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Evidence(enum.StrEnum):
    """What a fault is decided from."""

    READING = "reading"
    """It happened while the batches were read."""
    IDS = "ids"
    """Counting and comparing the samples' ids."""
    VALUES = "values"
    """An exact rule about the values."""
    STATISTICS = "statistics"
    """A large effect that chance does not explain."""
    MEASUREMENT = "measurement"
    """A measurement that only an assertion makes. The audit never gives these codes."""


@dataclass(frozen=True)
class Fault:
    code: str
    title: str
    evidence: Evidence
    fix: str
    """The advice where neither the check nor the guilty stage knows better."""
    explains: tuple[str, ...] = ()
    """The codes that follow from this fault. A report that has it leaves them out."""


class Symptom(enum.StrEnum):
    """One form of a fault, for stages that can cause only that form."""

    LOST_TAIL = "missing-samples/tail"
    TOO_FEW_STEPS = "missing-samples/steps"
    ERASED_INPUTS = "collapsed-sampler/inputs"
    TOO_FEW_ELEMENTS = "missing-samples/count"
    OTHER_SAMPLES_EACH_EPOCH = "missing-samples/changing"
    WHOLE_COPIES = "duplicate-samples/copies"
    CHANGING_EVAL_CONTENT = "unstable-eval/content"
    IRREPRODUCIBLE_CONTENT = "irreproducible/content"
    DRAWS_BY_POSITION = "frozen-augmentation/position"
    MOVED_APART = "augmented-apart/stage"
    UNEQUAL_SHAPES = "pipeline-error/shape"
    RANDOM_CONTENT = "different-data/random"
    RESUMED_IN_ANOTHER_ORDER = "not-resumable/order"


COUNTS = ("duplicate-samples", "extra-samples", "missing-samples")
COVERAGE = ("collapsed-sampler", *COUNTS)
FROZEN_ORDER = ("unshuffled", "frozen-shuffle", "frozen-batches")
ORDER = (*FROZEN_ORDER, "weak-shuffle")
OF_VALUES = ("bad-range", "bad-labels", "label-mapping", "unseen-class", "target-leak")
_RESHUFFLE = "draw a new permutation of the samples at the start of each epoch."

# Causes come before what they can cause, and reports keep this order.
_TABLE = (
    Fault(
        "pipeline-error", "the pipeline raises an error", Evidence.READING,
        "mend the file, sample or function that the error names; its traceback is chained.",
    ),
    Fault(
        "stalls", "no batch comes within `timeout`", Evidence.READING,
        "look for an endless loop or a wait that nothing ends; if it is only slow, raise timeout=.",
    ),
    Fault(
        "empty", "the first epoch has no sample", Evidence.READING,
        "check its file pattern, filters and counts.",
    ),
    Fault(
        "never-ends", "an epoch has no end and no `steps_per_epoch`", Evidence.READING,
        "pass steps_per_epoch, to the training loop and to this check, or make the data end.",
    ),
    Fault(
        "runs-out", "an epoch has fewer batches than `steps_per_epoch`, or none", Evidence.READING,
        "pass a function or an object that makes a new iterator for each epoch.",
    ),
    Fault(
        "bad-shape", "the fields of a batch disagree, or its axes are wrong", Evidence.READING,
        "cut every field of a batch with the same indices.",
        (*COVERAGE, *OF_VALUES, "misaligned", "skew"),
    ),
    Fault(
        "aliased-batches", "fetching a batch overwrites an earlier one", Evidence.READING,
        "yield a new array each time, for example buffer.copy().",
        (*COVERAGE, *OF_VALUES, "misaligned"),
    ),
    Fault(
        "misaligned", "samples come with labels that are not their own", Evidence.IDS,
        "keep each sample and its label together: one file list, one shuffle, one set of indices.",
        (*COUNTS, "unstable-eval", "label-mapping", "augmented-apart", "frozen-augmentation"),
    ),
    Fault(
        "augmented-apart", "a picture moves, and its mask, boxes or points do not move with it",
        Evidence.VALUES,
        "draw each flip, crop and turn once, and apply that draw to the picture and its targets.",
    ),
    Fault(
        "leakage", "validation samples are also trained on", Evidence.IDS,
        "split the data once, before any shuffle, oversampling or windowing.",
    ),
    Fault(
        "shard-overlap", "two ranks get the same sample", Evidence.IDS,
        "give each rank its own shard, and shuffle after sharding or with one seed.",
        COVERAGE,
    ),
    Fault(
        "uneven-shards", "the ranks take different numbers of steps", Evidence.READING,
        "shard by sample instead of by file, or give every rank the same number of steps.",
        ("missing-samples",),
    ),
    Fault(
        "collapsed-sampler", "an epoch is drawn from a tenth of the samples or less", Evidence.IDS,
        "check the sampler's weights and the range of the indices that it draws.",
        (*COUNTS, *ORDER, "skew", "bad-labels", "unseen-class", "target-leak"),
    ),
    Fault(
        "unstable-eval", "two passes over the evaluation data differ", Evidence.IDS,
        "choose the evaluation samples once, and give them no random transform.",
        ("missing-samples",),
    ),
    Fault(
        "duplicate-samples", "a sample comes more often than the data holds it", Evidence.IDS,
        "draw each epoch from one permutation of the indices, without replacement.",
        ("missing-samples", "frozen-batches", "weak-shuffle"),
    ),
    Fault(
        "extra-samples", "there are samples that the data does not hold", Evidence.IDS,
        "remove filler rows and stray files, or correct size=.",
    ),
    Fault(
        "missing-samples", "a pass over the data lacks samples", Evidence.IDS,
        "check the slice bounds, filters and counts on the way from the source.",
    ),
    Fault(
        "non-finite", "a value is NaN or infinite", Evidence.VALUES,
        "look for a log of zero, a division by zero or an empty field.",
    ),
    Fault(
        "overflow", "values wrapped round or saturated in a narrow type", Evidence.VALUES,
        "compute in floats or a wider type, and clip before casting back.",
        ("bad-tokens", "bad-labels", "skew"),
    ),
    Fault(
        "bad-range", "inputs are scaled twice, not as the model expects, or are constant",
        Evidence.VALUES,
        "scale the inputs once, to the range that the model expects.",
    ),
    Fault(
        "bad-tokens", "the tokens or their attention mask cannot be right", Evidence.VALUES,
        "encode the text with the model's own tokenizer, and take the mask from it.",
    ),
    Fault(
        "bad-labels", "the targets cannot be what the loss expects", Evidence.VALUES,
        "check the stage that makes the labels.",
        ("unseen-class",),
    ),
    Fault(
        "label-mapping", "two splits number the classes differently", Evidence.STATISTICS,
        "list the classes once, and give that list to both splits.",
    ),
    Fault(
        "unseen-class", "validation has classes that training lacks", Evidence.VALUES,
        "shuffle the samples before the split, or stratify it by class.",
        ("skew",),
    ),
    Fault(
        "target-leak", "an input column is the target, or a function of it", Evidence.VALUES,
        "remove that column from the inputs; for windows, end them before the target's step.",
    ),
    Fault(
        "batch-dependent", "a sample's values depend on its batch mates", Evidence.VALUES,
        "take the statistic for each sample, or once from the training data.",
    ),
    Fault(
        "skew", "training and validation data are prepared differently", Evidence.STATISTICS,
        "send both through one preprocessing function, with the training data's statistics.",
    ),
    Fault(
        "unshuffled", "every epoch is in the stored order", Evidence.IDS,
        f"{_RESHUFFLE} If the code does, check that the shuffled result is the one used.",
        ("weak-shuffle",),
    ),
    Fault(
        "frozen-shuffle", "the epochs repeat one order", Evidence.IDS,
        f"{_RESHUFFLE} A fixed seed must be combined with the epoch's number.",
        ("weak-shuffle",),
    ),
    Fault(
        "frozen-batches", "the order changes, but the batches hold the same samples", Evidence.IDS,
        "shuffle the samples before they are cut into batches, anew for each epoch.",
        ("weak-shuffle",),
    ),
    Fault(
        "weak-shuffle", "labels cluster in batches, or neighbours stay together",
        Evidence.STATISTICS,
        "shuffle over the whole data set: use a buffer as large as the data, or permute the "
        "indices.",
    ),
    Fault(
        "frozen-augmentation", "random draws repeat by sample, by position or by worker",
        Evidence.STATISTICS,
        "seed the generator anew for each epoch and each worker, or let it run on.",
    ),
    Fault(
        "irreproducible", "two builds of the pipeline differ", Evidence.IDS,
        "seed every shuffle and split.",
    ),
    Fault(
        "wrong-device", "a batch is not on the device", Evidence.MEASUREMENT,
        "move the batches to the device as the pipeline's last stage.",
    ),
    Fault(
        "not-learning", "the loss does not fall", Evidence.MEASUREMENT,
        "check that one model lives through all the steps, that its weights start at random and "
        "are updated, and that the labels belong to the inputs; if it is slow, raise epochs=.",
    ),
    Fault(
        "not-resumable", "a restored iterator goes on differently", Evidence.MEASUREMENT,
        "seed every shuffle, and save the position, the epoch and every random generator.",
    ),
    Fault(
        "too-much-memory", "reading takes too much memory, or more each epoch",
        Evidence.MEASUREMENT,
        "stream the data, and keep shuffle buffers, caches and prefetching small.",
    ),
    Fault(
        "graph-growth", "each epoch adds to a graph or traces a function again",
        Evidence.MEASUREMENT,
        "build the dataset and its iterator once, and only run the initializer each epoch.",
    ),
    Fault(
        "input-bound", "the training step waits for data", Evidence.MEASUREMENT,
        "prefetch, or add workers; pc.profile(pipeline) names the slowest stage.",
    ),
    Fault(
        "different-data", "two pipelines deliver different samples", Evidence.MEASUREMENT,
        "find the stage that treats the samples differently.",
    ),
    Fault(
        "slower", "a pipeline is slower than its baseline", Evidence.MEASUREMENT,
        "pc.profile(pipeline) shows where the time goes.",
    ),
    Fault(
        "undecided", "an assertion's question stays open", Evidence.MEASUREMENT,
        "raise max_seconds, or use a quieter machine.",
    ),
)  # fmt: skip

# A report names what was checked in these words, and `report.checked` has the codes.
TOPICS = {
    "reading": ("pipeline-error", "stalls", "empty"),
    "batch counts": ("never-ends", "runs-out"),
    "shapes": ("bad-shape", "aliased-batches"),
    "coverage": COVERAGE,
    "shuffle": ORDER,
    "stable evaluation": ("unstable-eval",),
    "shards": ("shard-overlap", "uneven-shards"),
    "leaks between splits": ("leakage",),
    "labels": ("misaligned", "bad-labels", "label-mapping", "unseen-class", "target-leak"),
    "ranges": ("non-finite", "overflow", "bad-range"),
    "tokens": ("bad-tokens",),
    "augmentation": ("augmented-apart", "frozen-augmentation"),
    "preprocessing": ("batch-dependent", "skew"),
    "reproducibility": ("irreproducible",),
}
FAULTS = {fault.code: fault for fault in _TABLE}
AUDIT_CODES = tuple(fault.code for fault in _TABLE if fault.evidence != Evidence.MEASUREMENT)
