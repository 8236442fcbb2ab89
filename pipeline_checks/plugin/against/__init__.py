"""`--pipeline-against`: the same test at a git ref, timed in turns with this process."""
