"""Reads epochs once, under a deadline, into compact fingerprints and summaries."""

from pipeline_checks.recording import formats  # noqa: F401
from pipeline_checks.recording.data import Recording
from pipeline_checks.recording.loop import read, record
from pipeline_checks.recording.plan import Plan

__all__ = ["Plan", "Recording", "read", "record"]
