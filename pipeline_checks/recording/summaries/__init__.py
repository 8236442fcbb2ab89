"""Observers see batches, from our loop or from the user's, and keep a summary of them."""
