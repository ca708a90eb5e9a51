"""A server meets signals, kills, a full disk and files that change under it."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.processes import eventually, has_ended, workers_of
from tests.serving import CORRAL, serving
from tests.worker_hooks import Brake, hooked_env

ENDLESS = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "n": 64, "stream": True}
LONG_PROMPTS = {"prompt": [f"{index}{'x' * 4000}" for index in range(64)], "max_tokens": 1, "stream": True}
CACHED = ["--threads", 1, "--cache-disk", "50MB"]
DIE_WHILE_WRITING = """
import os, signal, sys

def die(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".kv"):
        os.truncate(arguments[0], 100)
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
"""


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "x" * 299, "max_tokens": 1} | fields)


def reused(server):
    return complete(server).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def at_home(home, **variables):
    return os.environ | {"CORRAL_HOME": str(home)} | variables


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake.on_loads(tmp_path_factory.mktemp("brake"))


@pytest.fixture(scope="module")
def server(folder, brake):
    with serving("--models-dir", folder, "--threads", 1, "--max-loaded", 1, env=brake.env) as server:
        yield server


@pytest.fixture
def model(folder, dense, request):
    """Copy the model under a name of its own, since a model that crashes twice is started with a delay."""
    return shutil.copy(dense, folder / f"{request.node.name[-20:].strip(']').replace('[', '')}.gguf")


def worker_of(server, model):
    def pids():
        models = server.http.get("/corral/models").json()["models"]
        return [one["pid"] for one in models if one["name"] == model.stem and one["pid"]]

    assert eventually(pids)
    return psutil.Process(pids()[0])


def test_a_worker_killed_in_its_load_fails_the_request_and_the_next_one_works(server, model, brake):
    with ThreadPoolExecutor() as threads, brake.applied():
        reply = threads.submit(complete, server, model=model.stem)
        worker_of(server, model).kill()
    assert (reply.result().status_code, "ended (Killed" in reply.result().text) == (500, True)
    assert not [line for line in server.log if f"Loaded {model.stem}" in line]
    assert complete(server, model=model.stem).is_success


@pytest.mark.parametrize(("body", "lines"), [(LONG_PROMPTS, 0), (ENDLESS, 9)], ids=["prefill", "decode"])
def test_a_worker_killed_at_work_ends_the_stream_in_an_error(server, model, body, lines):
    with server.http.stream("POST", "/v1/completions", json=body | {"model": model.stem}) as reply:
        frames = filter(None, reply.iter_lines())
        for _ in range(lines):
            next(frames)
        worker_of(server, model).kill()
        assert "ended (Killed" in "".join([*frames][-2:])
    assert complete(server, model=model.stem).is_success


def test_a_file_that_vanishes_is_served_until_it_is_unloaded_and_may_come_back(server, model, dense):
    assert complete(server, model=model.stem).is_success
    model.unlink()
    assert complete(server, model=model.stem).is_success
    assert server.http.post("/corral/unload", json={"model": model.stem}).json()["unloaded"]
    gone = complete(server, model=model.stem)
    assert (gone.status_code, model.stem in gone.text) == (404, True)
    shutil.copy(dense, model)
    assert complete(server, model=model.stem).is_success


def test_a_file_that_is_cut_short_under_its_worker_gives_no_other_reply_and_is_named(server, model):
    def ask():
        reply = complete(server, model=model.stem, deterministic=True, seed=0, max_tokens=8).json()
        return reply.get("choices") or reply["error"]["message"]

    before = ask()
    os.truncate(model, 20_000)
    after = ask()
    assert after == before or "ended (Bus error" in after  # If the file was mapped.
    server.http.post("/corral/unload", json={"model": model.stem})
    assert eventually(lambda: "is truncated" in ask())


def test_sigterm_to_every_process_lets_a_reply_finish_and_saves_the_cache(dense, tmp_path):
    """A service manager sends the signal to the whole group in this way."""
    with serving(dense, *CACHED, "--drain-seconds", 120, env=at_home(tmp_path)) as server:
        assert reused(server) == 0
        body = ENDLESS | {"n": 4, "max_tokens": 500}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            for process in (*workers_of(server.process.pid), server.process):
                process.terminate()
            assert reply.read().count(b'"finish_reason":"length"') == 4
        assert server.process.wait(60) == 0
    with serving(dense, *CACHED, "--drain-seconds", 0, env=at_home(tmp_path)) as server:
        assert reused(server) == 299
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as reply:
            server.process.terminate()
            assert b"unloaded before the reply was complete" in reply.read()
        assert server.process.wait(60) == 0


def test_a_kill_leaves_no_orphan_and_no_damaged_file(dense, tmp_path):
    env = hooked_env(tmp_path, DIE_WHILE_WRITING) | {"CORRAL_HOME": str(tmp_path)}
    with serving(dense, *CACHED, env=env) as server:
        assert reused(server) == 0
        server.http.post("/corral/unload", json={"model": "dense"})
        assert [file.stat().st_size for file in tmp_path.rglob("*.kv*")] == [100]
        assert reused(server) == 0
        with server.http.stream("POST", "/v1/completions", json=ENDLESS):
            (worker,) = workers_of(server.process.pid)
            server.process.kill()
            assert eventually(lambda: has_ended(worker))
    assert not [line for line in server.log if "is ignored" in line]


@pytest.fixture
def full_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("This user may not mount a file system.")
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(10**6))
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_on_a_full_disk_replies_go_on_and_what_must_write_says_so(dense, full_disk):
    env = at_home(full_disk, TMPDIR=str(full_disk))
    with serving(dense, *CACHED, env=env) as server:
        assert [reused(server), reused(server)] == [0, 299]
        copied = server.http.post("/api/copy", json={"source": "dense", "destination": "twin"})
        assert "No space left" in copied.json()["error"]
        added = subprocess.run([*CORRAL, "keys", "add", "ann"], env=env, capture_output=True, text=True)
        assert (added.returncode, added.stderr.count("\n"), "No space left" in added.stderr) == (1, 1, True)
        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["dense"]
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert sum("The cache cannot be written" in line for line in server.log) == 1
