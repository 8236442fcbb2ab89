import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")
MODELS = ("model.pt", "model.keras", "model.safetensors")


@pytest.fixture
def command(tmp_path, installed):
    """Runs the command from the wheel, beside model files, and proves that they are left alone."""
    for name in MODELS:
        (tmp_path / name).write_text("trained")

    def run(*arguments, launcher=(), within=()):
        words = [str(SCRIPTS / a) if (SCRIPTS / a).is_file() else a for a in arguments]
        start = (
            [*launcher, "-m", "pipeline_checks"]
            if launcher
            else [installed / "bin/pipeline-checks"]
        )
        before = {path.name for path in tmp_path.iterdir()}
        done = subprocess.run(
            [*within, sys.executable, *start, "--report", "report.json", *words],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(installed), "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(done.stdout, done.stderr)
        assert all((tmp_path / name).read_text() == "trained" for name in MODELS)
        written = tmp_path / "report.json"
        report = json.loads(written.read_text()) if written.exists() else {}
        return types.SimpleNamespace(
            status=done.returncode,
            text=done.stdout + done.stderr,
            report=report,
            codes=[
                each["code"] for each in report.get("findings", []) + report.get("warnings", [])
            ],
            new_files={p.name for p in tmp_path.iterdir() if p.is_file()} - before - {written.name},
        )

    return run
