"""A large request is refused as early as it can be, and what it costs is not multiplied. bench/stalls.py times that."""

import asyncio
import json
import random
import threading
from contextlib import closing

import pytest
from fastapi.routing import APIRoute

import corral
from corral.apis.common.errors import HttpError
from corral.config.options import Options
from corral.config.server import AuthConfig, LogConfig, RequestLimits
from corral.core.cancellation import Cancelled, cancelled_when
from corral.core.requests import Generate
from corral.engine.prompt import TokenizedPrompt
from corral.engine.request import RequestState
from corral.llama.model import Model
from corral.server import large_bodies
from corral.server.app import _ROUTERS
from corral.server.state import AppState
from tests.serving import serving

CHAT = "/v1/chat/completions"
HELLO = {"model": "dense", "messages": [{"role": "user", "content": "a"}], "max_tokens": 4, "temperature": 0}
HELLO |= {"options": {"num_predict": 4, "temperature": 0}}  # Ollama's API reads only these.
PADDING = {"unknown": "a" * 70_000}


@pytest.fixture(scope="module")
def server(dense):
    with serving(dense, "--threads", 1, "--context", 512, "--max-stops", 5000) as server:
        yield server


@pytest.fixture(scope="module")
def model(dense):
    return Model(dense)


def collections_in(schema):
    if isinstance(schema, dict) and schema.get("type") in ("list", "tuple", "dict"):
        yield schema
    if isinstance(schema, dict):
        schema = [part for key, part in schema.items() if key != "metadata"]
    for part in schema if isinstance(schema, list | tuple) else ():
        yield from collections_in(part)


def test_every_list_of_every_body_stops_at_its_first_error():
    routes = [route for router in _ROUTERS for route in router.routes if isinstance(route, APIRoute)]
    for route in filter(lambda route: route.body_field, routes):
        route.body_field.validate({})  # This builds the validator.
        for found in collections_in(route.body_field._type_adapter.core_schema):
            takes_anything = found.get("values_schema") == {"type": "any"}
            assert found.get("fail_fast") or takes_anything, route.path


@pytest.mark.parametrize(
    ("path", "name", "limit"),
    [
        (CHAT, "messages", "messages"),
        ("/v1/messages", "tools", "tools"),
        ("/v1/rerank", "documents", "prompts"),
    ],
)
def test_a_list_is_counted_before_its_items_are_validated(server, path, name, limit):
    reply = server.http.post(path, json={name: [1] * 40_000})
    assert (reply.status_code, f"--max-{limit}" in reply.text) == (400, True)


def test_keys_are_counted_before_they_are_parsed(server):
    reply = server.http.post(CHAT, content=b"{" + b'"":0,' * 500_001)
    assert (reply.status_code, "too many keys" in reply.text) == (413, True)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/api/chat", "/apply-template", "/completions"])
@pytest.mark.parametrize("body", [HELLO | {"stream": False}, HELLO | {"messages": [1]}])
def test_a_large_body_is_answered_as_a_small_one(server, path, body):
    small, large = (server.http.post(path, json=body | more) for more in ({}, PADDING))
    assert (large.status_code, large.json().keys()) == (small.status_code, small.json().keys())
    assert large.json().get("error") == small.json().get("error")


@pytest.mark.parametrize("start", [b"{x", b"[]", b"null", b'"\xff"'])
def test_a_large_body_that_is_no_json_object_is_refused_as_a_small_one(server, start):
    small, large = (server.http.post(CHAT, content=start + b" " * spaces) for spaces in (0, 70_000))
    assert (large.status_code, large.json()) == (400, small.json())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_huge_body_is_parsed_in_pieces_to_the_same_value(monkeypatch, encoding):
    monkeypatch.setattr(large_bodies, "_HUGE_BYTES", 0)
    monkeypatch.setattr(large_bodies, "LARGE_BYTES", 7)
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(['"', "\\", ":", "é🦩", "\ud83d", "\n", "abcdefgh"], k=rng.randrange(9)))

    for _ in range(300):
        value = {text(): [text(), 0.5, {text(): text()}, text()]}
        data = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode(encoding, "surrogatepass")
        assert large_bodies._parsed([data]) == json.loads(data)
    for data in (
        b'[1"abcdefghijklmn"]',
        b'["abcdefghijklmn"1]',
        b'["abcdefg\nhijklmn"]',
        b'["abcdefghijklmn',
    ):
        with pytest.raises(HttpError, match="not valid JSON"):
            large_bodies._parsed([data])


def test_a_tenant_gets_no_second_thread_by_leaving():
    async def leave_and_come_back():
        state = AppState(
            engine, host="127.0.0.1", auth=AuthConfig(), limits=RequestLimits(), logs=LogConfig()
        )
        released = threading.Event()
        left = asyncio.create_task(state.aside("ann", released.wait))
        await asyncio.sleep(0)
        left.cancel()
        again = asyncio.create_task(state.aside("ann", released.is_set))
        for _ in range(3):
            await state.aside("bob", lambda: None)
        released.set()
        return await again

    with closing(corral.AsyncEngine()) as engine:
        assert asyncio.run(leave_and_come_back())


def test_max_stops_can_be_raised(server):
    at, over = (server.http.post(CHAT, json=HELLO | {"stop": [*map(str, range(n))]}) for n in (5000, 5001))
    assert (at.status_code, "--max-stops" in over.text) == (200, True)


def test_a_prompt_far_past_the_context_is_refused_from_its_start_unless_it_is_to_be_cut(engine, dense):
    text = "q" * 200_000
    for ask in (engine.chat, engine.complete):
        with pytest.raises(corral.ContextOverflowError, match="has about") as refusal:
            ask(dense, text)
        assert (refusal.value.tokens, refusal.value.context) == (pytest.approx(len(text), rel=0.01), 2048)
    assert engine.complete(dense, text, truncate=True, max_tokens=1).usage.prompt_tokens < 2048


def test_tokenizing_stops_when_the_client_has_left(model):
    answers = iter([False, False, False, True])
    with cancelled_when(answers.__next__), pytest.raises(Cancelled):
        model.vocab.encode("word " * 10**6)


def test_choices_share_their_prediction_and_may_not_repeat_prompts_without_end(model):
    def prepare(tokens, **options):
        request, prompts = Generate(["a", "b"], Options(n=128, **options)), [TokenizedPrompt(tokens)] * 2
        return RequestState(request, prompts, model.vocab, context_length=2**20, checkpointed=False)

    assert len({id(choice.prediction) for choice in prepare([5], prediction="abc").completions}) == 1
    with pytest.MonkeyPatch.context() as patch, pytest.raises(corral.InvalidRequestError, match="Lower n"):
        patch.setattr("corral.engine.request._MOST_COPIED_TOKENS", 1000)
        prepare([5] * 10)
