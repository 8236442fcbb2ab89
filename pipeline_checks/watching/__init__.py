"""Records the batches that the user's own training takes, by patching the frameworks."""
