"""The `pipeline-checks` command: its arguments, and running the script as Python would."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from pathlib import Path

from pipeline_checks.core import settings
from pipeline_checks.report import files

_DESCRIPTION = """\
Run a training script as Python would, audit the data that it trains on, print the report, and stop
the script before it saves a model. Options go before the script; what follows it is the script's.
"""
_EPILOG = "Exit status: 0 if clean, 1 with findings, 2 if the script failed or did not train."
_SUFFIXES = (".html", ".md", ".json")


def _seconds(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "pipeline-checks",
        "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        _DESCRIPTION,
        _EPILOG,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--report",
        metavar="FILE",
        action="append",
        default=[],
        help="write FILE.html, .md or .json",
    )
    add("--no-samples", action="store_true", help="keep the data's samples out of the HTML report")
    add("--max-seconds", metavar="N", type=_seconds, default=60, help="the budget (default: 60)")
    add("--ignore", metavar="CODE", action="append", default=[], help="accept this fault code")
    add("--strict", action="store_true", help="fail on warnings too")
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add("script", metavar="SCRIPT", nargs=argparse.PARSER, help="the script and its arguments")
    return parser


def _settings(options: argparse.Namespace) -> tuple[settings.Settings, str]:
    """Those of the script's repository, and the script's name as they would have it."""
    name = options.script[0]
    script = Path.cwd() / "_" if options.module else Path(name).absolute()
    path = settings.find(script.parent) or settings.find(Path.cwd())
    if path and not options.module and script.is_relative_to(path.parent):
        name = script.relative_to(path.parent).as_posix()
    return settings.load(path), name


def _check_script(name: str) -> None:
    if not os.path.exists(name):
        raise ValueError(f"there is no file {name!r}. For a module, pass -m before its name.")
    if name.endswith(".ipynb"):
        raise ValueError(f"{name} is a notebook. In it, put the training in `with pc.watch():`.")


def _run(script: list[str], is_module: bool) -> str:
    """Run the script to its end, and say why it failed if it did."""
    sys.argv = script
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script[0]))
    try:
        if is_module:
            runpy.run_module(script[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script[0]), run_name="__main__")
    except SystemExit as end:
        return f"it exited with {end.code!r}" if end.code else ""
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        return f"it raised {traceback.format_exception_only(error)[-1].strip()}"
    return ""


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    from pipeline_checks.api.audit_steps import accepted_codes
    from pipeline_checks.command.ending import Outcome
    from pipeline_checks.command.supervisor import Supervisor

    try:
        if not options.module:
            _check_script(options.script[0])
        paths = [files.checked_path(Path.cwd(), n, "--report", _SUFFIXES) for n in options.report]
        for path in paths:
            files.try_writing(path, "--report")
        found, name = _settings(options)
        ignored = accepted_codes(options.ignore) | found.of(name).ignore
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    outcome = Outcome(name, paths, found, options.strict or found.strict, not options.no_samples)
    supervisor = Supervisor(outcome, ignored, options.max_seconds)
    supervisor.conclude(failure=_run(options.script, options.module), has_ended=True)
