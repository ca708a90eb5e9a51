import asyncio
import inspect

import pytest

import corral
from tests.processes import ENDLESS, eventually, falls_idle, is_working, workers_of


def test_it_has_the_methods_of_engine_with_the_same_arguments():
    for name, method in inspect.getmembers(corral.Engine, inspect.isfunction):
        if not name.startswith("_"):
            twin = getattr(corral.AsyncEngine, name)
            assert inspect.signature(twin).parameters == inspect.signature(method).parameters


def test_its_help_includes_that_of_engine():
    assert inspect.getdoc(corral.Engine.chat) in inspect.getdoc(corral.AsyncEngine.chat)


def test_many_tasks_share_one_load_while_the_loop_runs(dense, hold_next_load):
    async def main():
        worker = hold_next_load()
        async with corral.AsyncEngine(threads=1) as engine:
            calls = asyncio.gather(
                *(engine.chat(dense, "hi", grammar=f'root ::= "r{i}"') for i in range(100))
            )
            assert await asyncio.to_thread(
                eventually, lambda: [one.waiting for one in engine.status()] == [100]
            )
            worker.resume()
            assert [reply.text for reply in await calls] == [f"r{i}" for i in range(100)]
            assert [one.pid for one in engine.status()] == [worker.pid]
            assert await engine.detokenize(dense, await engine.tokenize(dense, "a b")) == "a b"
            stream = engine.stream_complete(dense, "a", grammar='root ::= "red green"')
            assert "".join([delta.text async for delta in stream]) == "red green" == stream.reply.text

    asyncio.run(main())


@pytest.mark.parametrize("way", ["break", "with", "cancel"])
def test_leaving_cancels(smol, way):
    async def main():
        async with corral.AsyncEngine(context=2048) as engine:
            stream = engine.stream_chat(smol, "Tell a story.", **ENDLESS)
            await anext(stream)
            assert eventually(lambda: is_working(workers_of()))
            if way == "break":
                async for _ in stream:
                    break
            elif way == "with":
                async with stream:
                    pass
            else:
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.2):
                        while True:
                            await anext(stream)
            assert await asyncio.to_thread(falls_idle, workers_of())

    asyncio.run(main())


def test_a_failed_load_is_tried_again(tmp_path, dense):
    async def main():
        async with corral.AsyncEngine() as engine:
            with pytest.raises(corral.ModelNotFoundError):
                await engine.load(tmp_path / "late.gguf")
            (tmp_path / "late.gguf").write_bytes(dense.read_bytes())
            assert (await engine.load(tmp_path / "late.gguf")).kind == "chat"

    asyncio.run(main())
