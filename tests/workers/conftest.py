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


def _launcher(flags, program, ranks, folder):
    outer = os.readlink("/proc/self/ns/net")
    launch = [sys.executable, PROGRAMS / "launch.py", outer, PROGRAMS / program, str(ranks), folder]
    return ["unshare", flags, *launch]


@pytest.fixture(scope="session")
def unshare_flags():
    for flags in ("-n", "-rn"):
        try:
            command = _launcher(flags, "none", 0, ".")
            probe = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
        except OSError as error:
            reason = str(error)
        else:
            if probe.returncode == 0:
                return flags
            reason = probe.stderr.strip()
    pytest.skip(f"needs a loopback-only network namespace, and none can be made: {reason}")


@pytest.fixture(scope="session")
def run_ranks(unshare_flags, tmp_path_factory, pytestconfig):
    """`run_ranks(program, ranks)` gives what the ranks pickled into their folder, by name."""

    def run_ranks(program, ranks):
        folder = tmp_path_factory.mktemp("ranks")
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        paths = [str(pytestconfig.rootpath), *filter(None, [env.get("PYTHONPATH")])]
        env |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "-1"}
        with (folder / "log").open("w") as log:
            command = _launcher(unshare_flags, program, ranks, folder)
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
