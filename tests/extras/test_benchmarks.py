"""The benchmarks that reach into the engine still run. Their figures are not looked at."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("command", "last_line"),
    [("host_time", "Default sampling: "), ("sampling --rows 2 --steps 1", "| Mirostat 2")],
)
def test_a_benchmark_runs_to_its_end(command, last_line, pytestconfig):
    arguments = [sys.executable, "-m", *f"bench.{command}".split()]
    run = subprocess.run(arguments, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1].startswith(last_line)
