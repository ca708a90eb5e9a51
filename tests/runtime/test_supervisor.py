import io
import subprocess
import sys
from functools import partial

import pytest

import corral
from corral.runtime import machine
from corral.runtime.worker_handle import WorkerProcess
from tests import tiny
from tests.processes import eventually, has_ended, workers_of

LONG = {"max_tokens": 4000, "ignore_eos": True, "n": 64}


def test_a_crash_fails_that_models_requests_and_the_next_one_restarts_it(tiny_models):
    others = workers_of()
    with corral.Engine(threads=1) as engine:
        stream = engine.stream_chat(tiny_models["dense"], "a", **LONG)
        next(stream)
        (worker,) = set(workers_of()) - set(others)
        bystander = engine.stream_chat(tiny_models["hybrid"], "a", max_tokens=300, ignore_eos=True)
        next(bystander)
        worker.kill()
        with pytest.raises(corral.WorkerError, match=r"dense ended \(Killed"):
            list(stream)
        assert list(bystander)[-1].finish_reason == "length"
        assert engine.chat(tiny_models["dense"], "a", max_tokens=1).usage.completion_tokens == 1


def test_closing_ends_the_workers_and_their_requests(dense):
    others = workers_of()
    with corral.Engine() as engine:
        stream = engine.stream_chat(dense, "a", **LONG)
        next(stream)
    assert set(workers_of()) <= set(others)
    with pytest.raises(corral.WorkerError, match="unloaded"):
        list(stream)
    with pytest.raises(corral.InvalidRequestError, match="closed"):
        engine.chat(dense, "a")


def test_a_script_needs_no_guard_and_its_worker_dies_with_it(dense, tmp_path):
    (tmp_path / "gguf.py").write_text("raise SystemExit('the working folder must not shadow a module')")
    (tmp_path / "llguidance.py").write_text("raise SystemExit('the working folder must not shadow a module')")
    script = f"import corral\nengine = corral.Engine()\nprint(engine.load({str(dense)!r}).kind, flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as parent:
        assert parent.stdout.readline() == b"chat\n"
        (worker,) = workers_of(parent.pid)
        parent.kill()
    assert eventually(lambda: has_ended(worker))


def test_llama_cpps_reason_for_refusing_a_file_is_passed_on(engine, tmp_path):
    model = tiny.write(tmp_path / "short.gguf", metadata={"block_count": 3})
    with pytest.raises(corral.ModelError, match=r"short\.gguf.*blk\.2"):
        engine.load(model)


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "150000 100000", "memory.max": "1000"}, 1, 1000),
        (
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "7",
            },
            1,
            7,
        ),
    ],
)
def test_a_cgroups_limits_are_respected(tmp_path, monkeypatch, files, cores, memory):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert (machine.usable_cores(), machine.free_bytes()) == (cores, memory)


def test_the_pipes_are_buffered_also_where_that_is_not_the_default(monkeypatch):
    """Under eventlet, pipes are unbuffered. A raw pipe may write only a part of a long message."""
    monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, bufsize=0))
    process = WorkerProcess(on_message=lambda message: None, on_exit=lambda how: None).process
    process.kill()
    process.wait()
    assert (type(process.stdin), type(process.stdout)) == (io.BufferedWriter, io.BufferedReader)
