"""A table's batch resumes after a kill and after Ctrl-C."""

import signal
import subprocess

import pytest

import corral
from tests import scripted
from tests.processes import eventually
from tests.serving import CORRAL
from tests.worker_hooks import hooked_env

# The worker drops every row after these, so the batch cannot end before it is stopped.
ANSWER_100_ROWS = """
import itertools
from corral.engine.core import EngineCore

start, rows = EngineCore.start, itertools.count()
EngineCore.start = lambda *arguments: next(rows) < 100 and start(*arguments)
"""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_the_command_resumes_after_it_is_stopped(engine, tmp_path, stop):
    model = scripted.write(tmp_path / "scripted.gguf")
    (tmp_path / "in.csv").write_text("id,text\n" + "".join(f"{n:04},row {n}\n" for n in range(400)))
    files = [tmp_path / "in.csv", tmp_path / "out.csv"]
    command = [*CORRAL, "batch", *files, "--model", model, "--prompt", "Say: {text}", "--threads", "1"]
    env = hooked_env(tmp_path, ANSWER_100_ROWS)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        log = tmp_path / ".out.csv.progress-wal"
        try:
            assert eventually(lambda: log.exists() and log.stat().st_size > 100_000)
        finally:
            process.send_signal(stop)
        assert ("again to resume" in process.communicate()[1]) == (stop == signal.SIGINT)
    assert 0 < corral.run_table(engine, *files, model=model, prompt="Say: {text}").resumed < 400
    assert files[1].read_text().splitlines()[1:] == [f"{n:04},row {n},Hello there.," for n in range(400)]
