"""What the plugin adds to pytest's start. Run with: pytest -s tests/benchmarks/test_startup.py"""

import resource
import statistics
import subprocess
import sys

PAIRS = 100  # a start varies by far more than the plugin adds


def processor_seconds():
    """Of finished child processes. Other load disturbs it less than it does the clock."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def test_the_plugin_adds_at_most_30_ms(tmp_path, monkeypatch):
    # pip compiles what it installs, so both sides get to keep their bytecode.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    (tmp_path / "test_nothing.py").write_text("def test_it():\n    assert True\n")

    def run(*options):
        start = processor_seconds()
        command = [sys.executable, "-m", "pytest", "-q", *options]
        subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
        return processor_seconds() - start

    sides = {"with": (), "without": ("-p", "no:pipeline_checks.plugin")}
    run()
    pairs = [
        {side: run(*sides[side]) for side in sorted(sides, reverse=bool(number % 2))}
        for number in range(PAIRS)
    ]
    added = statistics.median(pair["with"] - pair["without"] for pair in pairs)
    ratio = statistics.median(pair["with"] / pair["without"] for pair in pairs)
    without = statistics.median(pair["without"] for pair in pairs)
    print(f"\nwithout {without * 1e3:.0f} ms, added {added * 1e3:.1f} ms, ratio {ratio:.3f}")
    assert added <= 0.030
