"""Every public name."""

from pipeline_checks.findings import Finding, PipelineAssertionError, Unchecked

__all__ = ["Finding", "PipelineAssertionError", "Unchecked"]
