"""Reads epochs once, under a deadline, into compact fingerprints and summaries."""

from pipeline_checks.recording.data import Recording
from pipeline_checks.recording.reader import Plan, read, record

__all__ = ["Plan", "Recording", "read", "record"]
