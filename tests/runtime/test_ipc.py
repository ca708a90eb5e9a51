"""Any request reaches its worker as it was made, and a large one keeps no other message waiting."""

import io
from itertools import islice
from queue import SimpleQueue

import pytest

from corral import Options
from corral.core.events import Failed
from corral.core.requests import Chat, Generate, MultimodalPrompt, Render, Tokenize
from corral.runtime import ipc
from corral.runtime.ipc import Cancel, Events, Part, Submit


def requests(text):
    parts = [text, {"image": f"data:{text}"}, {"image": b"\xff"}]
    chat = Chat([{"role": "system", "content": text}, {"role": "user", "content": parts}])
    return [
        Generate([text, chat, MultimodalPrompt([7, *parts])], Options(seed=2**70)),
        Tokenize(chat),
        Render(chat),
    ]


@pytest.mark.parametrize(
    ("given", "expected"), [("é🦩", "é🦩"), ("a\ud83d", "a\ufffd")], ids=["whole", "half"]
)
def test_texts_and_images_arrive(given, expected, monkeypatch):
    monkeypatch.setattr(ipc, "_PART_BYTES", 3)
    assert [ipc.unpack_request(ipc.pack_input(one)) for one in requests(given)] == requests(expected)


def test_an_error_that_quotes_half_a_surrogate_pair_does_not_end_the_worker():
    ipc.write(pipe := io.BytesIO(), Events({1: [Failed("ModelError", "a\udcff")]}))
    assert [*ipc.read(io.BytesIO(pipe.getvalue()))] == [Events({1: [Failed("ModelError", "a\ufffd")]})]


def test_large_requests_go_by_turns_with_other_messages_until_they_are_cancelled(monkeypatch):
    monkeypatch.setattr(ipc, "_PART_BYTES", 2)
    messages = ipc.interleave(outgoing := SimpleQueue())
    for request_id, packed in enumerate([b"aabbccddee", b"xxyy", b"z"]):
        outgoing.put(Submit(request_id, memoryview(packed)))
    assert [*islice(messages, 6)] == [
        *(Part(0, b"aa"), Part(0, b"bb"), Submit(2, memoryview(b"z"))),
        *(Part(1, b"xx"), Part(0, b"cc"), Submit(1, memoryview(b"yy"))),
    ]
    outgoing.put(Cancel(0))
    outgoing.put(None)
    assert [*messages] == [Cancel(0)]


def test_a_request_of_many_parts_is_put_together(engine, dense, monkeypatch):
    monkeypatch.setattr(ipc, "_PART_BYTES", 7)
    text = "".join(map(str, range(300)))
    assert engine.detokenize(dense, engine.tokenize(dense, text)) == text
