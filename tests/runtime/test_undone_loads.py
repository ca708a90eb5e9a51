"""A load that is refused, fails or is cancelled changes nothing."""

import asyncio
import os
import signal

import pytest

import corral
from tests.processes import eventually

TOO_LONG = 2**24


class InterruptError(Exception):
    pass


def loaded(engine):
    return {model.name: model.facts and model.facts.context for model in engine.status()}


def test_a_refused_or_interrupted_load_leaves_the_worker_and_its_settings(folder):
    def interrupt(_):
        raise InterruptError

    with corral.Engine(models_dir=folder, threads=1, memory="2GB") as engine:
        engine.load("a", context=128)
        (before,) = engine.status()
        with pytest.raises(corral.ModelError, match="memory"):
            engine.load("a", context=TOO_LONG, save=True)
        with pytest.raises(InterruptError):
            engine.load("a", context=256, progress=interrupt)
        assert engine.load("a").context == 128
        assert eventually(lambda: [model.pid for model in engine.status()] == [before.pid])
        assert not engine.catalog.describe("a").saved


def test_a_model_that_made_way_for_a_failed_load_comes_back(folder):
    def kill_the_load(step):
        if step.action == "loading" and not step.done_bytes:
            os.kill(engine.status()[-1].pid, signal.SIGKILL)

    with corral.Engine(models_dir=folder, threads=1, memory="2GB", max_loaded=1) as engine:
        engine.load("a", context=128, keep_alive="1h")
        with pytest.raises(corral.WorkerError, match="Killed"):
            engine.load("a", context=256, progress=kill_the_load)
        assert eventually(lambda: loaded(engine) == {"a": 128})
        with pytest.raises(corral.ModelError, match="memory"):
            engine.load("b", context=TOO_LONG)
        assert eventually(lambda: loaded(engine) == {"a": 128})
        assert engine.status()[0].expires_at


def test_requests_that_arrive_during_a_load_get_its_outcome(folder):
    async def context_after(engine, context):
        """Start a load, and return the context that a request which arrives during it is given."""
        begun = asyncio.Event()
        load = asyncio.create_task(engine.load("a", context=context, progress=lambda _: begun.set()))
        await begun.wait()
        with pytest.raises(corral.ContextOverflowError) as overflow:
            await engine.complete("a", "x" * 1000)
        await asyncio.gather(load, return_exceptions=True)
        return overflow.value.context

    async def main():
        async with corral.AsyncEngine(models_dir=folder, threads=1, memory="2GB", max_loaded=2) as engine:
            await asyncio.gather(engine.load("b", context=64), engine.load("a", context=128))
            assert await context_after(engine, 256) == 256
            assert loaded(engine) == {"b": 64, "a": 256}  # The model made way for itself.
            await engine.unload("b")
            assert await context_after(engine, TOO_LONG) == 256

    asyncio.run(main())
