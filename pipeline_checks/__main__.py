"""`python -m pipeline_checks`, which is the same as the `pipeline-checks` command."""

from pipeline_checks.command import main

if __name__ == "__main__":
    main()
