"""Samples that take a millisecond each, so that no epoch of them passes a short trial."""

import time

import numpy as np

import pipeline_checks as pc

SIZE, SECONDS, CLASSES = 9_600, 120, 12
ROWS = np.arange(SIZE)
HELD_OUT = np.arange(SIZE, SIZE + 2_400)
LEAKED = np.r_[HELD_OUT, 5, 4_000, 9_400]


def load(row):
    time.sleep(0.001)
    return np.random.default_rng(int(row)).normal(size=24).astype("float32")


def label_of(rows):
    """The data is stored class by class."""
    return rows * CLASSES // SIZE % CLASSES


def audit(*given, **more):
    return pc.audit(*given, max_seconds=SECONDS, **more)


def found(report):
    return [each.code for each in (*report.findings, *report.warnings)]


def open_questions(report):
    return {each.code for each in report.unchecked} - {
        "non-finite",
        "pipeline-error",
        "unseen-class",
    }
