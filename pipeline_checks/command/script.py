"""The process that runs the script, as Python would."""

from __future__ import annotations

import contextlib
import os
import pickle
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path

import psutil

from pipeline_checks.command import job, trackers
from pipeline_checks.report import publishing
from pipeline_checks.writes import monitor
from pipeline_checks.writes.channel import Channel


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
    except KeyboardInterrupt:
        return "it was interrupted"
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        return f"it raised {traceback.format_exception_only(error)[-1].strip()}"
    return ""


def _end_with_parent(channel: Channel) -> None:
    """If the command is killed, the script must not go on writing to the files that it has open."""
    channel.wait_until_closed()
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            worker.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def main(descriptor: int, folder: str) -> None:
    scratch, channel = Path(folder), monitor.attach(descriptor)
    threading.Thread(
        target=_end_with_parent, args=[channel], name="pipeline-checks-parent", daemon=True
    ).start()
    from pipeline_checks.command.supervisor import Supervisor

    work: job.Job = pickle.loads((scratch / job.JOB).read_bytes())
    publishing.want(work.has_page, work.with_samples)
    supervisor = Supervisor(job.Parent(channel, scratch), work.ignore, work.seconds)
    trackers.switch_off(scratch, supervisor.fail)
    supervisor.conclude(failure=_run(work.script, work.is_module), has_ended=True)
