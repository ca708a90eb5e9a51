"""A load that is refused, fails or is cancelled changes nothing."""

import asyncio

import psutil
import pytest

import corral
from tests.processes import eventually

TOO_LONG = 2**24


class InterruptError(Exception):
    pass


def loaded(engine):
    return {model.name: model.facts and model.facts.context for model in engine.status()}


def test_a_refused_or_interrupted_load_leaves_the_worker_and_its_settings_even_at_the_limit(
    folder, hold_next_load
):
    def interrupt(_):
        raise InterruptError

    with corral.Engine(models_dir=folder, threads=1, memory="2GB", max_loaded=1) as engine:
        engine.load("a", context=128)
        (before,) = engine.status()
        with pytest.raises(corral.ModelError, match=r"^a needs .* of memory"):
            engine.load("a", context=TOO_LONG, save=True)
        with pytest.raises(corral.ModelError, match=r"^b:latest needs .* of memory"):
            engine.load("b:latest", context=TOO_LONG)
        hold_next_load()
        with pytest.raises(InterruptError):
            engine.load("a", context=256, progress=interrupt)
        assert engine.load("a").context == 128
        assert eventually(lambda: [model.pid for model in engine.status()] == [before.pid])
        assert not engine.catalog.describe("a").saved


def test_a_model_that_made_way_for_a_failed_load_comes_back(folder):
    def kill_the_load(_):
        if len(workers := engine.status()) == 2:
            assert eventually(lambda: engine.status()[0].state == "unloading")
            psutil.Process(workers[1].pid).kill()
            assert eventually(lambda: len(engine.status()) == 1)
            old.resume()

    with corral.Engine(models_dir=folder, threads=1, memory="2GB", max_loaded=1) as engine:
        engine.load("a", context=128, keep_alive="1h")
        for model in "ab":
            old = psutil.Process(engine.status()[0].pid)
            old.suspend()  # The load cannot finish until this worker has left.
            with pytest.raises(corral.WorkerError, match="Killed"):
                engine.load(model, context=256, progress=kill_the_load)
            assert eventually(lambda: [model.state for model in engine.status()] == ["idle"])
            assert loaded(engine) == {"a": 128}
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


def test_a_load_that_takes_over_from_a_cancelled_one_stays_and_keep_alive_alone_reloads_nothing(
    folder, hold_next_load
):
    async def begun(engine):
        has_begun = asyncio.Event()
        load = asyncio.create_task(engine.load("a", context=128, progress=lambda _: has_begun.set()))
        await has_begun.wait()
        return load

    async def main():
        async with corral.AsyncEngine(models_dir=folder, threads=1) as engine:
            worker = hold_next_load()
            first, second = await begun(engine), await begun(engine)
            first.cancel()
            await asyncio.wait([first])
            worker.resume()
            await second
            (before,) = engine.status()
            for keep_alive in ("1h", None):
                await engine.load("a", context=128, keep_alive=keep_alive, reset=True)
                (after,) = engine.status()
                assert (after.pid, after.state, bool(after.expires_at)) == (
                    before.pid,
                    "idle",
                    bool(keep_alive),
                )

    asyncio.run(main())
