"""The public functions: they check arguments, read, run the checks, and raise."""
