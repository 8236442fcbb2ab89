"""Reads a pipeline as a training loop would, under a deadline, and feeds a recorder."""
