"""Where a pipeline's time goes: one file for each framework that has stages."""
