"""Keeps the originals of the files that a script changes, and puts them back."""
