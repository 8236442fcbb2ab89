"""TensorFlow's servers listen on every interface, so they run where there is only loopback."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
SECONDS = 600


@pytest.fixture(scope="session")
def run_ranks(loopback_only, tmp_path_factory, pytestconfig):
    """`run_ranks(program, ranks)` gives what the ranks pickled into their folder, by name."""

    def run_ranks(program, ranks):
        folder = tmp_path_factory.mktemp("ranks")
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        paths = [str(pytestconfig.rootpath), *filter(None, [env.get("PYTHONPATH")])]
        env |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "-1"}
        with (folder / "log").open("w") as log:
            launch = PROGRAMS / "launch.py", PROGRAMS / program, str(ranks), folder
            command = [*loopback_only, sys.executable, *launch]
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=env, start_new_session=True
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == 0, (folder / "log").read_text()
        return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.pickle"))]

    return run_ranks
