"""Findings and timings as text, Markdown and HTML."""
