"""What a stream holds when its model is slow to start, or dies."""

import asyncio

import pytest

from corral.apis.anthropic import convert as anthropic
from corral.apis.anthropic.protocol import MessagesRequest
from corral.apis.common import stream
from corral.apis.openai import convert as openai
from corral.apis.openai.protocol import ChatCompletionRequest
from corral.apis.responses import convert as responses
from corral.apis.responses.protocol import ResponsesRequest
from corral.apis.responses.store import ResponseStore
from corral.core.errors import WorkerError
from corral.core.events import Delta, Started

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
APIS = {
    "chat": lambda: openai.translate("m", ChatCompletionRequest(**CHAT)),
    "responses": lambda: responses.translate(
        "m", ResponsesRequest(input="Hi", stream=True), ResponseStore().for_tenant()
    ),
    "messages": lambda: anthropic.translate("m", MessagesRequest(**CHAT)),
}


@pytest.mark.parametrize(
    ("api", "heartbeat", "failure"),
    [
        ("chat", b":\n\n", b'data: {"error"'),
        ("responses", b"event: response.in_progress\n", b"event: response.failed\n"),
        ("messages", b"event: ping\n", b"event: error\n"),
    ],
)
def test_a_waiting_stream_has_a_heartbeat_and_a_failure_ends_it(monkeypatch, api, heartbeat, failure):
    monkeypatch.setattr(stream, "_HEARTBEAT_SECONDS", 0.001)

    async def read():
        computed = asyncio.Event()

        async def events():
            await computed.wait()
            yield Delta(0, "Hello")
            raise WorkerError("The process ended.")

        frames = APIS[api]().writer.frames(Started(), events())
        _, beat = await anext(frames), await anext(frames)
        computed.set()
        return beat, *[frame async for frame in frames][-2:]

    beat, text, last = asyncio.run(read())
    assert beat.startswith(heartbeat)
    assert b'"Hello"' in text
    assert (last.startswith(failure), b"The process ended." in last) == (True, True)
