"""Checks of what the batches hold. They judge the whole samples that a recording keeps."""
