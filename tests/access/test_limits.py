"""Each limit lets its own value through, and refuses one more by name."""

import asyncio
import json
import select
import socket
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.client.async_engine import AsyncEngine
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.requests import Generate
from corral.runtime.transport import RequestContext
from corral.server.middleware.limits import JsonScanner
from tests.access.conftest import LIMITS
from tests.processes import eventually

CHAT = "/v1/chat/completions"
SAID = {"role": "user", "content": "a"}
HELLO = {"model": "dense", "messages": [SAID], "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 60_000}}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", **parameters}}}


def padded(size, make):
    """What `make` gives for the filling that brings it to this size as JSON."""
    return make("a" * (size - len(json.dumps(make("")))))


def schema(size):
    return padded(size, lambda filling: {"type": "object", "description": filling})


BODIES = [
    ("max-body", CHAT, lambda size: padded(size, lambda filling: HELLO | {"unknown": filling})),
    ("max-nesting", CHAT, lambda depth: HELLO | {"unknown": nested(depth - 1)}),
    ("max-values", CHAT, lambda count: HELLO | {"unknown": [0] * (count - 8)}),
    ("max-messages", CHAT, lambda count: HELLO | {"messages": [SAID] * count}),
    ("max-images", CHAT, lambda count: HELLO | {"messages": [{"role": "user", "content": [IMAGE] * count}]}),
    ("max-tools", CHAT, lambda count: HELLO | {"tools": [tool(f"f{i}") for i in range(count)]}),
    ("max-prompts", "/v1/completions", lambda count: {"prompt": ["a"] * count, "max_tokens": 1}),
    (
        "max-prompts",
        "/v1/completions",
        lambda most: {"prompt": ["a"] * 2, "n": -(-most // 2), "max_tokens": 1},
    ),
    ("max-prompts", "/v1/embeddings", lambda count: {"input": ["a"] * count}),
    ("max-prompts", "/v1/rerank", lambda count: {"query": "a", "documents": ["a"] * count}),
    ("max-stops", CHAT, lambda count: HELLO | {"stop": [*map(str, range(count))]}),
    ("max-stop-length", "/v1/messages", lambda length: HELLO | {"stop_sequences": ["a" * length]}),
    ("max-schema", CHAT, lambda size: HELLO | {"json_schema": schema(size)}),
    ("max-schema", CHAT, lambda size: HELLO | {"regex": "a" * (size - 2)}),
    ("max-schema", CHAT, lambda size: HELLO | {"tools": [tool("f", **schema(size))]}),
]


@pytest.mark.parametrize(("limit", "path", "body"), BODIES)
def test_a_limit_holds_exactly(team, limit, path, body):
    at, over = (team.post("ann", path, content=json.dumps(body(LIMITS[limit] + more))) for more in (0, 1))
    assert (at.status_code < 500, "--max-" in at.text) == (True, False)
    assert over.status_code == (413 if limit in ("max-body", "max-values") else 400)
    assert over.json()["error"]["message"].endswith(f"--{limit}.")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/api/chat", HELLO | {"options": {"stop": "a" * 11}}, lambda reply: reply["error"]),
        ("/api/v1/generate", {"prompt": "a", "stop": "a" * 11}, lambda reply: reply["detail"]["msg"]),
        (
            "/api/extra/generate/stream",
            {"prompt": "a", "stop": "a" * 11},
            lambda reply: reply["detail"]["msg"],
        ),
        ("/completion", {"prompt": "a", "stop": "a" * 11}, lambda reply: reply["error"]["message"]),
        ("/apply-template", {"messages": [SAID] * 31}, lambda reply: reply["error"]["message"]),
        ("/v1/responses", {"input": [SAID] * 31, "stream": True}, lambda reply: reply["error"]["message"]),
    ],
)
def test_a_refusal_has_its_dialects_shape(team, path, body, message):
    for sent, status in [(body, 400), (body | {"unknown": [0] * 5000}, 413)]:
        reply = team.post("ann", path, sent)
        assert (reply.status_code, "--max-" in message(reply.json())) == (status, True)


@pytest.mark.parametrize("field", ["prompt", "negative_prompt", "prediction"])
def test_text_counts_wherever_it_is(team, field):
    reply = team.post("ann", "/v1/completions", {"prompt": "a", field: "a" * LIMITS["max-text"]})
    assert (reply.status_code, "--max-text" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("start", "is_measured"), [(b" \n", True), (b"\xef\xbb\xbf", True), (b"\r\n--", False)]
)
def test_json_is_measured_however_it_starts_and_an_upload_is_not(team, start, is_measured):
    assert ("--max-nesting" in team.post("ann", CHAT, content=start + b"[" * 50).text) == is_measured


def test_a_body_of_unknown_length_is_cut_off_at_the_limit(team):
    reply = team.post("ann", "/v1/messages", content=(b" " * 100_000 for _ in range(4)))
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")


def begun(team, name, announced, sent):
    """A connection on which a request's body has not all come."""
    connection = socket.create_connection(("127.0.0.1", team.server.http.base_url.port), timeout=60)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {team.keys[name]}\r\n"
    connection.sendall(f"{head}Content-Length: {announced}\r\n\r\n".encode() + b" " * sent)
    return connection


def test_a_body_that_is_announced_as_too_large_is_not_waited_for(team):
    with begun(team, "ann", 10**12, 0) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_the_bodies_in_a_tenants_queue_are_bounded_together(team):
    large = HELLO | {"unknown": "a" * 250_000}
    with begun(team, "ann", 250_001, 250_000) as first, begun(team, "laptop", 250_001, 250_000) as second:
        # The server may read the two in any order, and refuses the one that crosses the limit.
        (refused,), _, _ = select.select([first, second], [], [], 60)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert team.post("bob", CHAT, large).status_code == 200
    assert eventually(lambda: team.post("ann", CHAT, large).status_code == 200)


def test_a_full_queue_refuses_its_own_tenant_alone_until_a_place_is_free(team):
    long = {"prompt": "a", "n": 128, "ignore_eos": True, "stream": True, "cutstrings": "x"}
    with ExitStack() as flood:
        for _ in range(LIMITS["max-queue"]):
            stream = team.server.http.stream(
                "POST", "/v1/completions", json=long, headers=team.headers("ann")
            )
            assert flood.enter_context(stream).status_code == 200
        refused = team.post("laptop", "/v1/messages", HELLO | {"stream": True})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        for path in ("/api/generate", "/api/v1/generate", "/completion"):
            refused = team.post("ann", path, {"model": "dense", "prompt": "a"})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert team.post("bob", CHAT, HELLO).status_code == 200
        assert team.send("ann", "GET", "/corral/models").json()["models"][0]["running"] == LIMITS["max-queue"]
    assert eventually(lambda: team.post("ann", CHAT, HELLO).status_code == 200)


def test_a_reply_that_nobody_reads_is_stopped_with_an_error(dense):
    async def stall():
        async with AsyncEngine(context=2048, threads=1) as engine:
            await engine.load(dense)
            request = Generate(["a"], Options(n=4, ignore_eos=True, logprobs=0))
            events = engine.events(dense, request, request_context=RequestContext(max_unread=200))
            await anext(events)
            while engine.status()[0].running:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await anext(events)

    with pytest.raises(InvalidRequestError, match="--max-unread"):
        asyncio.run(stall())


TEXTS = st.text('\\"[]{},:é', max_size=6)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
)


def measures(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    inner = [*map(measures, items)]
    return max((depth + 1 for depth, _ in inner), default=0), 1 + sum(count for _, count in inner)


@settings(max_examples=80)
@given(VALUES, st.integers(1, 9))
def test_json_is_measured_alike_however_it_is_cut(value, size):
    text, outline = json.dumps(value).encode(), JsonScanner()
    for start in range(0, len(text), size):
        outline.add(text[start : start + size])
    assert (outline.nesting, outline.values) == measures(value)


def test_utf_16_hides_no_nesting():
    outline = JsonScanner()
    outline.add(json.dumps(["\u0122", nested(50)], ensure_ascii=False).encode("utf-16"))
    assert outline.nesting == 51
