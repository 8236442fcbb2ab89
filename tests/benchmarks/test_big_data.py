"""As many samples as ImageNet has, at 2 ms each, audited with `max_seconds=40`."""

import time

import numpy as np
import pytest

import pipeline_checks as pc

SIZE, BUDGET = 1_280_000, 40
TRAIN = np.arange(SIZE)
CLEAN = np.arange(SIZE, SIZE + 50_000)
LEAKED = np.r_[CLEAN, 17, 640_000, 1_279_000]
DECIDED = {"missing-samples", "duplicate-samples", "frozen-shuffle", "weak-shuffle", "leakage"}


def load(row):
    time.sleep(0.002)
    return np.random.default_rng(int(row)).random((16, 16, 3), "float32")


def of_tensorflow(rows, training, buffer=SIZE):
    tf = pytest.importorskip("tensorflow")

    def decode(row, label):
        image = tf.ensure_shape(tf.numpy_function(load, [row], tf.float32), [16, 16, 3])
        return tf.image.random_brightness(image, 0.1) if training else image, label

    data = tf.data.Dataset.from_tensor_slices((rows, rows // 1280 % 1000))
    return (data.shuffle(buffer) if training else data).map(decode).batch(256).prefetch(2)


def of_torch(rows, training, buffer=SIZE):
    torch = pytest.importorskip("torch")

    class Images(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = rows

        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            shift = float(torch.rand(())) / 10 if training else 0
            return load(rows[index]) + shift, rows[index] // 1280 % 1000

    return torch.utils.data.DataLoader(Images(), 256, shuffle=training and buffer == SIZE)


def seconds_of_a_bare_epoch(pipeline):
    batches = iter(pipeline)
    next(batches)
    start = time.perf_counter()
    for _ in range(4):
        next(batches)
    return (time.perf_counter() - start) / 4 * SIZE / 256


@pytest.mark.parametrize("build", [of_tensorflow, of_torch])
@pytest.mark.parametrize("case", ["healthy", "three leaks", "poor shuffle"])
def test_coverage_shuffle_and_leakage_are_decided(build, case):
    train = build(TRAIN, True, 1000 if case == "poor shuffle" else SIZE)
    validation = build(LEAKED if case == "three leaks" else CLEAN, False)
    start = time.perf_counter()
    report = pc.audit(train, validation=validation, max_seconds=BUDGET)
    seconds, bare = time.perf_counter() - start, seconds_of_a_bare_epoch(train)
    print(f"\n{build.__name__}, {case}: {seconds:.0f} s, 1/{bare / seconds:.0f} of a bare epoch")
    print(report)
    expected = {
        "healthy": [[]],
        "three leaks": [["leakage"]],
        "poor shuffle": [["weak-shuffle"], ["unshuffled"]],
    }
    assert [each.code for each in (*report.findings, *report.warnings)] in expected[case]
    assert not DECIDED & {each.code for each in report.unchecked}
    assert seconds <= BUDGET
