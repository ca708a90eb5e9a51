import subprocess
import sys
from pathlib import Path

import pytest

from tests.loopback import confined


@pytest.mark.skipif(sys.platform != "linux", reason="Ray is tested only in a network namespace.")
@pytest.mark.timeout(900)  # Ray's many processes start slowly on a busy machine.
@pytest.mark.parametrize("cases", ["cluster_command.py", "cluster_deployed.py", "cluster_two_nodes.py"])
def test_on_a_real_ray(cases, tmp_path):
    flags = ["-q", "--timeout=600", "--basetemp", tmp_path]
    pytest_ = [sys.executable, "-m", "pytest", *flags, Path(__file__).with_name(cases)]
    done = subprocess.run(confined(*pytest_), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
