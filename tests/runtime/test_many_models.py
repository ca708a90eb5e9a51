import asyncio
import math
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import corral
from corral.core import units
from corral.core.requests import Generate
from corral.runtime import machine
from corral.runtime.worker_handle import Watchdog
from tests import tiny
from tests.catalog.ggufs import write_gguf
from tests.catalog.hub_server import Hub
from tests.processes import eventually

LONG = {"max_tokens": 2000, "ignore_eos": True, "n": 128}


def states(engine):
    return {model.name: model.state for model in engine.status()}


def status(engine, name):
    return next(model for model in engine.status() if model.name == name)


def busy(engine, name):
    stream = engine.stream_complete(name, "a", **LONG)
    next(stream)
    return stream


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(-1, math.inf), ("-1", math.inf), ("-5m", math.inf), (10**400, math.inf), ("1h30m", 5400), (0, 0), ("0", 0),
     ("1.5s", 1.5), ("1m500ms", 60.5), (2.5, 2.5)],
)  # fmt: skip
def test_durations(value, seconds):
    assert units.parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["soon", "", "5d", "1h30", "m", True, math.nan, [1]])
def test_a_bad_keep_alive_is_refused_before_anything_loads(dense, value):
    with corral.Engine() as engine:
        with pytest.raises(corral.InvalidRequestError, match="keep_alive must be seconds"):
            engine.chat(dense, "a", keep_alive=value)
        assert not engine.status()


def test_one_seat_is_waited_for_without_threads_and_a_name_outlasts_its_eviction(folder):
    async def main():
        async with corral.AsyncEngine(
            models_dir=folder, max_loaded=1, trust_names=False, threads=1, default_model="outside"
        ) as engine:
            await engine.load(tiny.write(folder.parent / "outside.gguf"))
            stream = engine.stream_complete("outside", "a", **LONG)
            await anext(stream)
            threads = threading.active_count()
            calls = [
                asyncio.create_task(engine.complete(name, "a", max_tokens=1)) for name in "a" * 5 + "b" * 100
            ]
            while sum(model.waiting for model in engine.status()) < 105:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert states(engine) == {"outside": "busy", "a": "queued", "b": "queued"}
            assert threading.active_count() <= threads + 2
            for call in calls[:5]:
                call.cancel()
            await asyncio.wait(calls[:5])
            await stream.aclose()
            await asyncio.gather(*calls[5:])
            assert states(engine) == {"b": "idle"}
            assert (await engine.complete(None, "a", max_tokens=1)).usage.completion_tokens == 1
            assert [file.name for file in engine.loaded] == ["outside", "b"]

    asyncio.run(main())


def test_memory_evicts_the_idle_and_refuses_what_can_never_fit(folder):
    settings = {"models_dir": folder, "threads": 1, "kv_tokens": 256, "cache_ram": 0}
    with corral.Engine(**settings) as engine:
        need = engine.load("a").memory.total
    with corral.Engine(memory=int(1.5 * need), **settings) as engine:
        engine.load("a")
        with pytest.raises(corral.ModelError, match="memory"):
            engine.load("b", kv_tokens=2**22)
        assert states(engine) == {"a": "idle"}
        assert engine.load("b").kv_tokens == 256
        assert states(engine) == {"b": "idle"}


def test_what_exceeds_free_memory_is_paged_unless_no_paging_could_hold_it(folder, monkeypatch, caplog):
    monkeypatch.setattr(machine, "free_bytes", lambda _: 10**6)
    monkeypatch.setattr(machine, "total_bytes", lambda: 10**9)
    with corral.Engine(models_dir=folder, threads=1) as engine:
        assert engine.load("a").context == 2048
        assert "only 1.0 MB is free, so the system will page it" in caplog.text
        with pytest.raises(corral.ModelError, match=r"8\.6 GB of cache .* lower the context"):
            engine.load("b", context=2**24)
        assert states(engine) == {"a": "idle"}
        assert engine.unload("a:latest")


def test_a_keyword_yields_to_a_model_file_aloud_but_not_to_a_paired_projector(tmp_path, dense, caplog):
    shutil.copy(dense, tmp_path / "a.gguf")
    write_gguf(tmp_path / "mmproj-a.gguf", "clip")
    (tmp_path / "story.kcpps").write_text('{"model": "a.gguf", "contextsize": 128, "usecublas": ["normal"]}')
    with corral.Engine(models_dir=tmp_path, context=512, threads=1, mmproj="") as engine:
        facts = engine.load("story")
    assert (facts.context, facts.sees) == (128, False)
    assert "story.kcpps has its own context, which comes before any flag" in caplog.text


def test_busy_models_share_the_cores_and_explicit_threads_are_kept(folder):
    if (cores := machine.usable_cores()) < 2:
        pytest.skip("One core cannot be shared.")
    (folder / "fixed.yaml").write_text(f"name: fixed\nthreads: {cores}\nparameters: {{model: c.gguf}}")
    with corral.Engine(models_dir=folder, context=2048) as engine, busy(engine, "a"):
        assert status(engine, "a").threads == cores
        with busy(engine, "b"):
            assert sum(model.threads for model in engine.status()) == cores
        assert eventually(lambda: status(engine, "a").threads == cores)
        with busy(engine, "fixed"):
            assert [status(engine, name).threads for name in ("a", "fixed")] == [1, cores]


def test_a_stopped_worker_fails_its_requests_in_load_and_later(folder, hold_next_load, monkeypatch):
    # On a busy machine, any other worker may stand still for a second too.
    stopped, check = [hold_next_load().pid], Watchdog.check
    monkeypatch.setattr(
        Watchdog, "check", lambda one, size: check(one, size) if one._pid in stopped else None
    )
    with corral.Engine(models_dir=folder, hang_timeout="1s", threads=1) as engine:
        with pytest.raises(corral.WorkerError, match=r"ran a hung \(it stood still"):
            engine.load("a")
        stream = busy(engine, "a")
        stopped.append(status(engine, "a").pid)
        os.kill(stopped[-1], signal.SIGSTOP)
        with pytest.raises(corral.WorkerError, match=r"ran a hung \(it stood still"):
            list(stream)
        assert engine.complete("a", "a", max_tokens=1).usage.completion_tokens == 1


def test_unloading_waits_for_requests_and_closing_fails_those_that_wait(folder):
    with corral.Engine(models_dir=folder, max_loaded=1, threads=1) as engine, ThreadPoolExecutor() as pool:
        assert not engine.unload("a")
        with busy(engine, "a"):
            unloaded = pool.submit(engine.unload, "a")
            waiting = pool.submit(engine.complete, "b", "a", **LONG)
            assert eventually(lambda: states(engine) == {"a": "busy", "b": "queued"})
            assert not unloaded.done()
        assert unloaded.result()
        engine.close()
        assert isinstance(waiting.exception(), corral.CorralError)


def test_model_files_give_settings_and_defaults_and_are_read_again(folder, monkeypatch):
    def write(name, text):
        (folder / f"{name}.yaml").write_text(f"name: {name}\n{text}")

    def reply(name, **options):
        return engine.complete(name, "a", ignore_eos=True, **options).usage.completion_tokens

    write("two", "context_size: 128\nparameters: {model: a.gguf, max_tokens: 2}")
    write("three", "context_size: 128\nparameters: {model: a.gguf, max_tokens: 3}")
    with corral.Engine(models_dir=folder, context=512, threads=1, default_model="three") as engine:
        assert [reply("two"), reply(None), reply("two", max_tokens=5)] == [2, 3, 5]
        fallback = corral.Options(max_tokens=9, ignore_eos=True, n=4)
        assert (
            engine.run("two", Generate(["a"], corral.Options(), fallback=fallback))[
                -1
            ].usage.completion_tokens
            == 8
        )
        (shared,) = engine.status()
        assert (shared.name, shared.other_names, shared.facts.context) == ("two", ("three",), 128)

        write("two", "context_size: 128\nparameters: {model: a.gguf, max_tokens: 14}")
        assert eventually(lambda: reply("two") == 14)
        assert [model.pid for model in engine.status()] == [shared.pid]

        for name in ("two", "three"):
            write(name, "context_size: 64\nparameters: {model: b.gguf, max_tokens: 4}")
        assert eventually(lambda: reply("two") == reply("three") == 4)
        assert eventually(lambda: [model.facts.context for model in engine.status()] == [64])

        (folder / "two.yaml").unlink()
        time.sleep(0.2)
        assert reply("two") == 4
        engine.unload("two")
        assert eventually(lambda: not engine.status())
        time.sleep(0.2)
        with pytest.raises(corral.ModelNotFoundError):
            reply("two")
        assert [file.name for file in engine.loaded] == ["three"]

        monkeypatch.setattr("corral.catalog.model._TRUSTED_SECONDS", 0.3)
        assert engine.load("b").context == 512
        write("b", "parameters: {model: b.gguf, max_tokens: 6}")
        assert eventually(lambda: reply("b") == 6)


def test_a_requests_name_starts_a_download_only_where_that_is_allowed(tmp_path, dense, monkeypatch):
    with Hub(tmp_path / "hub") as hub:
        (tmp_path / "hub/acme/model").mkdir(parents=True)
        (tmp_path / "hub/acme/model/model-Q8_0.gguf").write_bytes(dense.read_bytes())
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        with (
            corral.Engine(home=tmp_path, trust_names=False) as engine,
            pytest.raises(corral.ModelNotFoundError),
        ):
            engine.complete("acme/model", "a")
        assert not hub.requests
        with corral.Engine(home=tmp_path, allow_downloads=True, threads=1) as engine:
            steps = []
            engine.load("acme/model", trusted=False, progress=steps.append)
        hub.shutdown()
    assert [*dict.fromkeys(step.action for step in steps)] == ["downloading", "loading"]
