"""Batches in, a bounded `Recording` out. It does not matter whose loop gives the batches."""
