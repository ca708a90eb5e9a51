"""An engine or a server either goes on working whole, or ends."""

import asyncio
import multiprocessing
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import httpx
import psutil
import pytest

import corral
from corral.batch.files import locked, open_lock
from corral.client.base import load_blocking
from corral.client.bulk import together
from corral.compat import LlamaCppInferenceEngine
from corral.core.hang_detector import ResourceUsage
from corral.core.requests import Tokenize
from corral.runtime.threads import TenantPool, TimerThread
from corral.runtime.transport import RequestContext
from corral.runtime.worker_handle import WorkerHandle
from tests import multimodal, tiny
from tests.processes import eventually
from tests.serving import CORRAL, serving
from tests.worker_hooks import Brake

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These tests set limits as Linux does.")

SHORT = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "n": 64, "stream": True}
_forked = {}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, dense):
    """A models folder with a, b and c."""
    folder = tmp_path_factory.mktemp("models")
    for name in "abc":
        shutil.copy(dense, folder / f"{name}.gguf")
    return folder


def limited_server(limit, *arguments):
    return serving(*arguments, "--threads", 1, command_prefix=["prlimit", limit])


def running(server):
    return sum(model["running"] for model in server.http.get("/corral/models").json()["models"])


def test_a_server_outlives_idle_connections_and_the_last_descriptor(folder):
    flags = [folder / "a.gguf", "--models-dir", folder]
    with limited_server("--nofile=64:256", *flags) as server:
        process = psutil.Process(server.process.pid)
        assert process.rlimit(resource.RLIMIT_NOFILE) == (256, 256)
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as reply, ExitStack() as flood:
            for _ in range(300):
                flood.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
            assert server.http.post("/v1/completions", json=SHORT | {"model": "b"}).is_success
            process.rlimit(resource.RLIMIT_NOFILE, (3, 256))
            assert server.http.post("/v1/completions", json=SHORT | {"model": "c"}).status_code == 503
            assert server.http.post("/v1/completions", json=SHORT | {"model": "b"}).is_success
            process.rlimit(resource.RLIMIT_NOFILE, (256, 256))
            assert next(reply.iter_lines())
        assert eventually(lambda: not running(server))
        assert server.http.post("/v1/completions", json=SHORT | {"model": "c"}).is_success


def test_weights_that_are_replaced_while_there_is_no_descriptor_are_not_answered_for(tmp_path):
    model, greedy = tiny.write(tmp_path / "m.gguf"), SHORT | {"temperature": 0, "logprobs": 1}
    with limited_server("--nofile=256", model) as server:
        old = server.http.post("/v1/completions", json=greedy).json()["choices"]
        (process := psutil.Process(server.process.pid)).rlimit(resource.RLIMIT_NOFILE, (3, 256))
        tiny.write(tmp_path / "new.gguf", seed=1).replace(model)
        assert eventually(lambda: server.http.post("/v1/completions", json=greedy).status_code == 503)
        process.rlimit(resource.RLIMIT_NOFILE, (256, 256))
        assert server.http.post("/v1/completions", json=greedy).json()["choices"] != old


def test_a_load_without_descriptors_fails_alone(engine, folder):
    engine.load(folder / "a.gguf")
    engine.unload(folder / "a.gguf")
    resolved = engine.resolver.look_up(str(folder / "a.gguf"), trusted=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(corral.WorkerError, match="Too many open files"):
            load_blocking(engine, resolved)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert engine.tokenize(folder / "a.gguf", "a")


def test_the_timer_outlives_a_task_and_a_tick_that_raise(caplog):
    timer = TimerThread(tick=lambda: 1 / 0)
    timer.tick_by(0)
    timer.post(lambda: [][0])
    assert timer.call(lambda: "alive") == "alive"
    timer.stop()
    assert {record.exc_info[0] for record in caplog.records} == {ZeroDivisionError, IndexError}


def test_a_callback_that_raises_costs_nothing(engine, dense):
    context = RequestContext(on_events=lambda _: 1 / 0)
    assert [*engine.events(dense, Tokenize("a"), request_context=context)]


def test_a_server_whose_thread_dies_exits_with_an_error(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import uvicorn\nuvicorn.Server.main_loop = None")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(
        [*CORRAL, "serve", "--port", "0"], env=env, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, "its thread corral-http died" in done.stderr) == (1, True)


def _tokenize_in_child(model):
    return _forked["engine"].tokenize(model, "a"), asyncio.run(_forked["async"].tokenize(model, "a"))


def test_an_engine_starts_afresh_in_a_forked_child(engine, dense):
    tokens = engine.tokenize(dense, "a")
    _forked.update({"engine": engine, "async": corral.AsyncEngine(threads=1, context=512)})
    asyncio.run(_forked["async"].find(dense))
    worker = {status.name: status.pid for status in engine.status()}["dense"]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_tokenize_in_child, [dense]).get(60) == (tokens, tokens)
    assert engine.tokenize(dense, "a") == tokens
    assert worker in [status.pid for status in engine.status()]
    _forked.clear()


def _complete_through_codegate(model):
    return asyncio.run(LlamaCppInferenceEngine().complete(str(model), prompt="a", max_tokens=1))["usage"]


def test_codegates_engine_starts_afresh_in_a_forked_child(dense):
    usage = _complete_through_codegate(dense)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_complete_through_codegate, [dense]).get(60) == usage
    LlamaCppInferenceEngine()._close_models()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_at_any_line_of_a_call_the_next_call_works(engine, dense):
    def interrupt_at(wanted, lines):
        def trace(frame, event, _):
            if event in ("line", "return") and next(lines) == wanted:
                raise KeyboardInterrupt
            return trace

        return trace

    tokens = engine.tokenize(dense, "a")
    with ThreadPoolExecutor(1) as other:
        for line in count():
            sys.settrace(interrupt_at(line, lines := count()))
            try:
                engine.tokenize(dense, "a")
                engine.status()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            # That the calls returned does not show this, since a finalizer swallows an interrupt.
            if next(lines) <= line:
                break
            assert other.submit(engine.tokenize, dense, "a").result(30) == tokens
    assert line > 100
    assert eventually(lambda: not any(status.running for status in engine.status()))


def _is_interrupted(call, point):
    """Raise KeyboardInterrupt at one of the places where Python handles a signal, and return it if that was reached.

    The caller keeps the error, and so its frames, as a notebook does.
    """
    points, error = count(), KeyboardInterrupt()

    def profile(_frame, event, _):
        if event in ("call", "c_return") and next(points) == point:
            raise error

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return error if next(points) > point else None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_while_a_batch_takes_its_lock_or_starts_its_rows_the_next_works(tmp_path):
    out = tmp_path / "out"

    def batch():
        with open_lock(out, tmp_path) as lock, locked(out, lock):
            assert sorted(together(lambda row, _: -row, [1, 2])) == [(1, -1), (2, -2)]

    with ThreadPoolExecutor(1) as other:
        for point in count():
            if not (_kept := _is_interrupted(batch, point)):
                break
            batch()
            other.submit(batch).result(30)
    assert point > 50
    assert not any(tmp_path.iterdir())


def test_an_output_has_one_batch_at_a_time(tmp_path):
    out = tmp_path / "out"

    def refused(lock):
        with pytest.raises(corral.InvalidRequestError, match="Another batch"), lock, locked(out, lock):
            pass

    with open_lock(out, tmp_path) as lock:
        (interrupted := locked(out, lock)).__enter__()
    with open_lock(out, tmp_path) as lock, locked(out, lock):
        del interrupted
        for _ in range(2):
            refused(open_lock(out, tmp_path))
        late = open_lock(out, tmp_path)
    with open_lock(out, tmp_path) as lock, locked(out, lock):
        refused(late)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_in_close_the_next_close_ends_the_workers(dense):
    for point in count(step=3):
        engine = corral.Engine(context=256, threads=1)
        engine.load(dense)
        [status] = engine.status()
        error = _is_interrupted(engine.close, point)
        engine.close()
        assert not psutil.pid_exists(status.pid)
        if not error:
            break


def test_python_exits_although_an_engine_is_closed_at_the_very_end():
    code = """
import corral
def replies():
    with corral.Engine():
        yield
next(unfinished := replies())
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_request_is_answered_although_its_worker_has_just_got_sigterm(engine, folder, monkeypatch):
    def worker():
        assert eventually(lambda: any(status.name == "b" and status.pid for status in engine.status()))
        return next(psutil.Process(status.pid) for status in engine.status() if status.name == "b")

    with ThreadPoolExecutor() as threads:
        with monkeypatch.context() as patch:  # The first worker is granted no memory, so its load cannot end.
            measured = threading.Event()
            patch.setattr(WorkerHandle, "grant_memory", lambda *_: measured.set())
            during_load = threads.submit(engine.tokenize, folder / "b.gguf", "a")
            assert measured.wait(60)
        worker().terminate()
        assert during_load.result()
    (loaded := worker()).terminate()
    assert engine.complete(folder / "b.gguf", "a", max_tokens=1).usage.prompt_tokens
    assert eventually(lambda: not loaded.is_running())


def test_during_a_load_probes_are_no_failures_and_sigterm_is_quiet(dense, tmp_path):
    command, brake = [*CORRAL, "serve", dense, "--port", "0"], Brake.on_loads(tmp_path)
    with (
        brake.applied(),
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=brake.env) as process,
    ):
        try:
            assert process.stderr.readline() == "Loading dense.\n"
            (listener,) = psutil.Process(process.pid).net_connections()
            url = f"http://127.0.0.1:{listener.laddr.port}/health"
            assert httpx.get(url, trust_env=False, timeout=60).status_code == 503
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_many_tenants_fit_in_a_small_address_space_and_a_huge_cache_is_a_400(dense):
    keys = [str(number) for number in range(12)]
    flags = [dense, "--context", 512, *(f"--api-key={key}" for key in keys)]
    with limited_server("--as=4000000000", *flags) as server:

        def post(key, path="/v1/completions", body=SHORT | {"regex": "a"}):
            return server.http.post(path, json=body, headers={"x-api-key": key}).status_code

        with ThreadPoolExecutor(36) as threads:
            assert {*threads.map(post, keys * 3)} == {200}
        assert post("0", "/corral/load", {"settings": {"kv_tokens": 2**28}}) == 400


def test_a_worker_that_waits_for_one_slow_image_after_another_does_not_hang(dense, tmp_path, monkeypatch):
    class SlowSite(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(1.5)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(multimodal.noise())

    seeing = {"mmproj": multimodal.write_projector(tmp_path / "projector.gguf"), "fetch_images": True}
    with (
        HTTPServer(("127.0.0.1", 0), SlowSite) as site,
        corral.Engine(context=512, threads=1, hang_timeout=4, **seeing) as engine,
    ):
        threading.Thread(target=site.serve_forever, daemon=True).start()
        images = [{"image": f"http://127.0.0.1:{site.server_port}/{number}"} for number in range(5)]
        assert engine.tokenize(dense, [{"role": "user", "content": images[:1]}])
        # At the real timeout, the processor time of a few fetches is too little to count as work.
        monkeypatch.setattr("corral.runtime.worker_handle.ResourceUsage", lambda *_: ResourceUsage())
        assert engine.tokenize(dense, [{"role": "user", "content": images}])
        site.shutdown()


def test_one_tenant_cannot_occupy_every_thread():
    pool, released, done = TenantPool(threads=3, threads_per_tenant=2), threading.Event(), []
    for _ in range(5):
        pool.submit("ann", lambda: done.append(released.wait()))
    pool.submit("bob", released.set)
    assert eventually(lambda: len(done) == 5)
