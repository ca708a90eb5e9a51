"""Events travel together: from the worker, to the event loop, and into a response."""

import asyncio
import io
import os
import threading

from corral.client.async_engine import from_any_thread
from corral.core.events import Delta, Done, Started
from corral.runtime import ipc, worker
from tests.server.test_streams import APIS


def test_one_requests_end_does_not_flush_the_others(monkeypatch):
    monkeypatch.setattr(worker, "_COALESCE_SECONDS", 3600)
    monkeypatch.setattr(worker, "_HEARTBEAT_SECONDS", 0)
    output = worker.OutputBuffer(pipe := io.BytesIO())
    a, b = Delta(0, "a"), Delta(0, "b")
    for events in ([], [(1, a), (2, a)], [(3, Started())], [(1, b), (2, Done()), (3, a)], [(1, Done())]):
        output.put(events)
    assert [message.by_request for message in ipc.read(io.BytesIO(pipe.getvalue()))] == [
        {},
        {3: [Started()]},
        {2: [a, Done()], 3: [a]},
        {1: [a, b, Done()]},
    ]


def test_held_text_goes_out_without_another_step():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "wb") as sink:
        output, messages = worker.OutputBuffer(sink), ipc.read(source)
        threading.Thread(target=output.send_when_due, daemon=True).start()
        for text in "abc":
            output.put([(1, Delta(0, text))])
            assert next(messages).by_request == {1: [Delta(0, text)]}


def test_calls_that_come_together_wake_the_loop_once(monkeypatch):
    async def run():
        loop, wakes, inbox = asyncio.get_running_loop(), [], asyncio.Queue()
        wake = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda call: wakes.append(wake(call)))
        for value in range(5):
            from_any_thread(inbox.put_nowait)(value)
        return [await inbox.get() for _ in range(5)], len(wakes)

    assert asyncio.run(run()) == ([0, 1, 2, 3, 4], 1)


def test_events_that_arrive_together_take_one_write():
    async def events():
        for text in "abc":
            yield Delta(0, text)

    async def read():
        return [frame async for frame in APIS["chat"]().writer.frames(Started(), events())]

    _, joined = asyncio.run(read())
    assert [joined.count(b'"content":"%c"' % text) for text in b"abc"] == [1, 1, 1]
