"""Holds another process before each change to a file, so that its parent can act first."""
