"""Behaviour that is the same through every entrypoint: each HTTP API, the Python API, CodeGate and the pipe."""

import asyncio
import io
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import corral
from corral.apis.anthropic.protocol import MessagesRequest
from corral.apis.kobold import protocol as kobold
from corral.apis.llamaserver import protocol as llamaserver
from corral.apis.ollama import protocol as ollama
from corral.apis.openai.protocol import ChatCompletionRequest, CompletionRequest
from corral.apis.responses.protocol import ResponsesRequest
from corral.compat import LlamaCppInferenceEngine
from tests import tiny
from tests.processes import eventually, suspended
from tests.server import entrypoints
from tests.server.entrypoints import CHAT_ROUTES, IN_PROCESS, ROUTES, RefusedError, at, user
from tests.server.raw import force
from tests.server.weather import OSLO
from tests.serving import serving

REFUSALS = (RefusedError, corral.CorralError)
# This bias allows only single letters, so the reply never ends by itself and its length is known.
LETTERS = {"logit_bias": {token: -100 for token, text in enumerate(tiny.TOKENS) if len(text) > 1}}
# Edits are left out, since their prompt has blank lines of its own.
SAME_PROMPT = [entrypoint for entrypoint in [*ROUTES, *IN_PROCESS] if entrypoint != "localai edits"]

every_entrypoint = pytest.mark.parametrize("entrypoint", [*ROUTES, *IN_PROCESS])
every_route = pytest.mark.parametrize("entrypoint", ROUTES)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module", autouse=True)
def _codegate_is_closed():
    yield
    LlamaCppInferenceEngine()._close_models()


@pytest.fixture
def ask(entrypoint, http, engine, dense):
    def ask(text="Hello", *, model="dense", stream=False, **options):
        options = {"temperature": 0} | options
        if entrypoint in ROUTES:
            return ROUTES[entrypoint].ask(http, text, model=model, stream=stream, **options)
        return IN_PROCESS[entrypoint](engine, dense.with_stem(model), text, stream, **options)

    return ask


@pytest.fixture
def both_ways(ask):
    def both_ways(*text, **options):
        whole = ask(*text, **options)
        assert ask(*text, stream=True, **options) == whole
        return whole

    return both_ways


@pytest.mark.parametrize("entrypoint", SAME_PROMPT)
def test_the_same_request_gives_the_same_text(both_ways, engine, dense):
    options = {"max_tokens": 12, **LETTERS}
    texts = [engine.chat(dense, text, temperature=0, **options).text for text in ("Hello", "Goodbye then")]
    assert [both_ways(text, **options) for text in ("Hello", "Goodbye then")] == texts
    assert (texts[0] != texts[1], len(texts[0])) == (True, 12)


@every_entrypoint
def test_characters_are_whole_even_when_the_reply_is_cut(both_ways):
    assert both_ways(**force("🦩龘ŝ")) == "🦩龘ŝ"
    cut = [both_ways(max_tokens=limit, **force("🦩龘ŝ")) for limit in range(1, 8)]
    assert cut == ["", "", "", "🦩", "🦩", "🦩", "🦩龘"]


@every_entrypoint
def test_unicode_line_breaks_do_not_split_a_streams_lines(both_ways):
    assert both_ways(**force("a\x85b\u2028c\u2029d")) == "a\x85b\u2028c\u2029d"


@every_entrypoint
def test_stop_strings_span_tokens(both_ways):
    assert both_ways(stop=["een bl"], **force("red green blue")) == "red gr"
    assert both_ways(stop=["blue sky"], **force("red green blue")) == "red green blue"


@every_route
def test_the_token_limit_is_kept_and_reported(http, entrypoint):
    route = ROUTES[entrypoint]
    place, reason = route.length_finish
    cut, whole = (route.post(http, "Hi", max_tokens=limit, **force("abcd")).json() for limit in (3, 9))
    assert (at(cut, route.text), at(cut, place)) == ("abc", reason)
    assert (at(whole, route.text), at(whole, place) != reason) == ("abcd", True)


@every_route
def test_a_huge_token_limit_leaves_the_prompt_alone(http, entrypoint):
    route = ROUTES[entrypoint]
    reply = route.post(http, "x" * 200, max_tokens=64000, echo=True, **force("a")).json()
    assert ("x" * 200 in at(reply, route.text), "warning" in reply) == (True, False)


@every_entrypoint
def test_equal_seeds_agree_and_others_differ(ask):
    a, b, c, d, e = (ask(seed=seed, temperature=1.5, max_tokens=16, **LETTERS) for seed in (7, 7, 8, 0, 0))
    assert a == b != c != d == e != a


@every_entrypoint
def test_a_schema_with_a_reference_keeps_its_key_order(both_ways):
    properties = {"zeta": {"$ref": "#/$defs/Age"}, "alpha": {"const": "Ada"}}
    schema = {"$defs": {"Age": {"const": 36}}, "type": "object", "properties": properties}
    schema |= {"required": ["alpha", "zeta"], "additionalProperties": False}
    record = json.loads(both_ways(json_schema=schema, max_tokens=200))
    assert list(record.items()) == [("zeta", 36), ("alpha", "Ada")]


@every_entrypoint
@whole_and_streamed
def test_a_constraint_that_cannot_be_enforced_is_refused(ask, stream):
    with pytest.raises(REFUSALS, match=r"cannot be enforced: .*\[a-z.* is not a .*regex"):
        ask(stream=stream, json_schema={"type": "string", "pattern": "^([a-z$"})
    with pytest.raises(REFUSALS, match="not valid GBNF"):
        ask(stream=stream, grammar="root ::= (")


@pytest.mark.parametrize("entrypoint", [*CHAT_ROUTES, "python"])
def test_control_text_in_a_message_is_plain_text(ask):
    """If each `<|im_end|>` became one control token, the second message would be within the context length."""
    assert ask("x" * 20, max_context_length=100, **force("a")) == "a"
    with pytest.raises(REFUSALS, match="100"):
        ask("<|im_end|>" * 20, max_context_length=100, **force("a"))


@every_route
def test_null_is_as_if_absent(http, entrypoint):
    kinds = [
        ChatCompletionRequest,
        CompletionRequest,
        ResponsesRequest,
        MessagesRequest,
        ollama.ChatRequest,
        ollama.GenerateRequest,
    ]
    kinds += [kobold.GenerateRequest, llamaserver.CompletionRequest]
    spellings = [name for kind in kinds for names in kind.spellings().values() for name in names]
    nulls = dict.fromkeys([*spellings, *(name for kind in kinds for name in kind.unsupported)])
    route = ROUTES[entrypoint]
    path, body = route.request("Hi", **force("red"))
    if route.envelope:
        body[route.envelope] = nulls | body[route.envelope]
    assert at(http.post(path, json=nulls | body).json(), route.text) == "red"


@pytest.mark.parametrize(
    ("entrypoint", "place"),
    [
        ("openai chat", "choices.%d.message.content"),
        ("openai completions", "choices.%d.text"),
        ("localai edits", "choices.%d.text"),
        ("kobold", "results.%d.text"),
        ("llama-server", "%d.content"),
    ],
)
def test_several_replies_differ(http, entrypoint, place):
    reply = ROUTES[entrypoint].post(http, "Hi", n=3, temperature=1.2, max_tokens=16, **LETTERS).json()
    assert len({at(reply, place % index) for index in range(3)} - {None}) == 3


@pytest.mark.parametrize("entrypoint", ["responses", "anthropic", "ollama chat", "ollama generate"])
def test_several_replies_are_refused_where_they_have_no_place(ask):
    with pytest.raises(RefusedError, match="not supported"):
        ask(n=3)


@every_route
def test_keep_alive_reaches_the_model(http, ask):
    def stay(keep_alive):
        before = time.time()
        ask(model="scripted", max_tokens=1, fields={"keep_alive": keep_alive})
        assert eventually(lambda: not status(http, "scripted")["running"])
        expires = status(http, "scripted")["expires_at"]
        return expires and before <= expires - 5400 <= time.time()

    assert [stay(value) for value in ("1h30m", -1, "1h30m", "-1")] == [True, None, True, None]
    with pytest.raises(RefusedError, match="keep_alive"):
        stay("soon")


@pytest.mark.parametrize(
    "path", ["/detokenize", "/apply-template", "/api/extra/tokenize", "/api/extra/detokenize"]
)
def test_keep_alive_counts_where_nothing_is_generated(http, path):
    body = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
    for keep_alive in (3600, -1):
        assert http.post(path, json=body | {"keep_alive": keep_alive}).is_success
        assert eventually(lambda: not status(http, "scripted")["running"])
        assert bool(status(http, "scripted")["expires_at"]) == (keep_alive > 0)


@pytest.mark.parametrize("name", ["scripted", "scripted:latest"])
def test_asking_about_a_model_does_not_extend_its_keep_alive(http, name):
    http.post("/corral/load", json={"model": "scripted", "keep_alive": 3600})
    expires = status(http, "scripted")["expires_at"]
    assert http.get("/props", params={"model": name}).is_success
    assert status(http, "scripted")["expires_at"] == pytest.approx(expires, abs=0.001)


def test_a_route_is_counted_by_its_whole_path(http):
    http.post("/v1/audio/speech", json={})
    assert eventually(lambda: 'route="/v1/audio/speech"' in http.get("/metrics").text)


# The APIs that truncate a raw prompt, and the words or codes by which the other APIs' clients know the error.
TRUNCATING = ["ollama raw", "kobold"]
OVERFLOW_MARKS = {
    "anthropic": "prompt is too long",
    "llama-server": "exceed_context_size_error",
    **dict.fromkeys(("ollama chat", "ollama generate"), "maximum context length"),
}


@pytest.mark.parametrize(
    "entrypoint", [entrypoint for entrypoint in [*ROUTES, *IN_PROCESS] if entrypoint not in TRUNCATING]
)
@whole_and_streamed
def test_too_long_a_prompt_is_refused_before_any_stream_with_both_sizes(entrypoint, ask, stream):
    with pytest.raises(REFUSALS, match=r"(?=.*\b204[78]\b)(?=.*\b302\d tokens)") as refusal:
        ask("x" * 3000, stream=stream)
    if entrypoint in ROUTES:
        response = refusal.value.response
        assert response.status_code == 400
        assert OVERFLOW_MARKS.get(entrypoint, '"code":"context_length_exceeded"') in response.text


@pytest.mark.parametrize("entrypoint", TRUNCATING)
@whole_and_streamed
def test_too_long_a_prompt_is_truncated_with_a_warning_where_the_api_says_so(http, entrypoint, stream):
    response = ROUTES[entrypoint].post(http, "x" * 3000, stream=stream, max_tokens=1)
    assert '"warning":"The prompt was cut from 3020' in response.text


@every_entrypoint
@whole_and_streamed
def test_an_unknown_model_is_refused_by_its_name(entrypoint, ask, stream):
    with pytest.raises(REFUSALS, match="nobody") as refusal:
        ask(model="nobody", stream=stream)
    assert entrypoint not in ROUTES or refusal.value.response.status_code == 404


@every_route
def test_a_damaged_file_is_named_with_its_fault_and_the_good_model_answers(ask):
    for name, fault in {"half": "cut short|truncated", "empty": "empty", "page": "HTML"}.items():
        with pytest.raises(RefusedError, match=rf"{name}\.gguf.*({fault})"):
            ask(model=name)
    assert ask(**force("a")) == "a"


def status(http, name):
    return next(model for model in http.get("/corral/models").json()["models"] if model["name"] == name)


@contextmanager
def connected(server, path, body):
    data = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        yield connection


LONG = {"max_tokens": 1900, "grammar": 'root ::= "Q" [a-z ]{20000}'}


@every_route
@pytest.mark.parametrize("stage", ["whole", "before the stream", "within the stream"])
def test_a_client_that_leaves_cancels_its_request(server, http, entrypoint, stage):
    def running():
        return status(http, "smol")["running"]

    http.post("/api/generate", json={"model": "smol"})
    pid = status(http, "smol")["pid"]
    request = ROUTES[entrypoint].request("Hi", model="smol", stream=stage != "whole", **LONG)
    with ExitStack() as stack:
        if stage != "within the stream":
            stack.enter_context(suspended(pid))
        with connected(server, *request) as connection:
            if stage == "within the stream":
                with connection.makefile("rb") as lines:
                    assert any(b':"Q' in line for line in lines)
                stack.enter_context(suspended(pid))
            assert eventually(running)
        assert eventually(lambda: not running() and http.get("/api/extra/perf").json()["idle"])


def test_a_request_that_still_waits_when_the_server_stops_is_told_to_try_again(dense):
    requests = [
        route.request("Hi", model="hybrid", stream=stream)
        for route in ROUTES.values()
        for stream in (False, True)
    ]
    flags = ["--models-dir", dense.parent, "--max-loaded", 1, "--drain-seconds", 0, "--threads", 1]
    with serving(dense, *flags) as server, ThreadPoolExecutor(len(requests)) as executor:

        def waiting():
            return sum(model["waiting"] for model in server.http.get("/corral/models").json()["models"])

        with suspended(status(server.http, "dense")["pid"]):  # It cannot make room for the other model.
            asked = [executor.submit(server.http.post, path, json=body) for path, body in requests]
            assert eventually(lambda: waiting() == len(requests))
            server.process.terminate()
            replies = [one.result() for one in asked]
        assert server.process.wait() == 0
    assert {(reply.status_code, reply.headers.get("Retry-After")) for reply in replies} == {(503, "1")}
    assert all("The server is stopping" in reply.text for reply in replies)


def test_closing_a_stream_in_python_cancels_its_request(engine, smol):
    stream = engine.stream_chat(smol, "Hi", **LONG)
    next(stream)
    (model,) = [model for model in engine.status() if model.running]
    with suspended(model.pid):
        stream.close()
        assert eventually(lambda: not any(model.running for model in engine.status()))


def test_a_pipe_that_breaks_cancels_its_request(engine, smol):
    class Breaking(io.BytesIO):
        def write(self, data):
            if b"$Q" in data:
                (model,) = [model for model in engine.status() if model.running]
                stack.enter_context(suspended(model.pid))
                raise BrokenPipeError
            return super().write(data)

    with ExitStack() as stack:
        with pytest.raises(BrokenPipeError):
            entrypoints.pipe(engine, smol, "Hi", True, Breaking(), **LONG)
        assert eventually(lambda: not any(model.running for model in engine.status()))


@whole_and_streamed
def test_cancelling_a_task_of_codegates_cancels_its_request(dense, stream):
    codegate = LlamaCppInferenceEngine()

    def busy():
        return any(model.running for model in codegate._generation_models._engine.status())

    async def main():
        await codegate.chat(dense, 2048, messages=user("Hi"), max_tokens=1)
        (model,) = codegate._generation_models._engine.status()
        with suspended(model.pid):
            task = asyncio.create_task(codegate.chat(dense, 2048, messages=user("Hi"), stream=stream))
            assert await asyncio.to_thread(eventually, busy)
            task.cancel()
            assert await asyncio.to_thread(eventually, lambda: not busy())

    asyncio.run(main())


FUNCTION = {"name": "weather", "parameters": OSLO}
CALLS = {
    "openai chat": (
        {"type": "function", "function": FUNCTION},
        "choices.0.message.tool_calls.0.function.name",
    ),
    "responses": ({"type": "function", **FUNCTION}, "output.-1.name"),
    "anthropic": ({"name": "weather", "input_schema": OSLO}, "content.-1.name"),
    "ollama chat": ({"type": "function", "function": FUNCTION}, "message.tool_calls.0.function.name"),
}


@pytest.mark.parametrize("entrypoint", CALLS)
@pytest.mark.parametrize("fault", ["No opening tag", "In the thinking"])
def test_a_call_that_is_written_carelessly_is_still_a_call(http, entrypoint, fault):
    tool, place = CALLS[entrypoint]
    fields = {"tools": [tool], "enable_thinking": True}
    assert (
        at(ROUTES[entrypoint].post(http, fault, model="careless", fields=fields).json(), place) == "weather"
    )


@pytest.mark.parametrize("entrypoint", ["openai chat", "responses", "anthropic"])
@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"enable_thinking": True}, "Let me see."),
        ({"thinking": True}, "Let me see."),
        ({"thinking": {"type": "enabled"}}, "Let me see."),
        ({"reasoning_effort": "high"}, "Let me see."),
        ({"reasoning": {"effort": "high"}}, "Let me see."),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "Let me see."),
        ({"reasoning_budget": 1}, "Let me"),
        ({"enable_thinking": True, "thinking_budget": 1}, "Let me"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}}, "Let me"),
        ({"enable_thinking": False}, ""),
        ({"enable_thinking": False, "reasoning_effort": "high"}, ""),
        ({"thinking": False}, ""),
        ({"thinking": {"type": "disabled"}}, ""),
        ({"reasoning_effort": "none"}, ""),
        ({"reasoning_budget": 0}, ""),
        ({"reasoning": {"effort": "none"}}, ""),
        ({"reasoning": {"enabled": False}}, ""),
        ({"reasoning": {"max_tokens": 0}}, ""),
        ({"chat_template_kwargs": {"enable_thinking": False}}, ""),
    ],
    ids=str,
)
def test_each_vendors_switch_for_reasoning_works(http, entrypoint, fields, reasoning):
    reply = ROUTES[entrypoint].post(http, "Think", model="scripted", fields=fields).text
    assert ("Let me" in reply, "see." in reply) == (bool(reasoning), "see." in reasoning)


@pytest.mark.parametrize("entrypoint", [*ROUTES, "python"])
def test_stop_token_ids_end_the_reply(both_ways):
    first, second = tiny.TOKENS.index("a"), tiny.TOKENS.index("b")
    options = {"logit_bias": {first: 50, second: 100}, "stop_token_ids": [second], "min_tokens": 2}
    assert both_ways(max_tokens=9, **options) == "aa"
    assert both_ways(max_tokens=9, trim_stop=False, **options) == "aab"
    assert both_ways(stop_token_ids=[second], **force("abc")) == "abc"


OPENAI_LIKE = ["openai chat", "openai completions", "responses", "anthropic", "llama-server"]


@pytest.mark.parametrize("entrypoint", OPENAI_LIKE)
def test_other_servers_fields_are_honoured_or_refused_by_name(ask):
    assert ask(stop=["een"], include_stop_str_in_output=True, **force("red green b")) == "red green"
    refused = {"use_beam_search": True, "bad_words": ["a"], "grammar_lazy": True, "reasoning_format": "none"}
    for name, value in refused.items():
        with pytest.raises(RefusedError, match=f"{name} is not supported"):
            ask(**{name: value})


@pytest.mark.parametrize("entrypoint", ["openai chat", "openai completions", "llama-server"])
def test_the_cache_is_used_unless_that_is_refused(http, entrypoint):
    def reused(**more):
        return at(
            ROUTES[entrypoint].post(http, "Keep this. " * 4, max_tokens=0, **more).json(), "timings.cache_n"
        )

    reused()
    assert [reused(cache_prompt=False), reused(cache_prompt=False), reused() > 30] == [0, 0, True]


@pytest.mark.parametrize(
    ("entrypoint", "place"),
    [("openai chat", "content.0.top_logprobs"), ("openai completions", "top_logprobs.0")],
)
def test_n_probs_asks_for_logprobs(http, entrypoint, place):
    def logprobs(count):
        reply = ROUTES[entrypoint].post(http, "Hi", model="smol", temperature=0, max_tokens=1, n_probs=count)
        return at(reply.json(), "choices.0.logprobs")

    assert (len(at(logprobs(3), place)), logprobs(0)) == (3, None)


@pytest.mark.parametrize("entrypoint", ["ollama chat", "kobold", "llama-server"])
def test_a_temperature_below_zero_is_zero(ask):
    assert ask(temperature=-1, top_k=-5, max_tokens=9, **LETTERS) == ask(max_tokens=9, **LETTERS)


@pytest.mark.parametrize(
    ("path", "field", "truncates"),
    [
        ("/v1/embeddings", "input", False),
        ("/embeddings", "input", False),
        ("/embedding", "content", False),
        ("/api/embed", "input", True),
        ("/api/embeddings", "prompt", True),
        ("/api/extra/embeddings", "input", True),
    ],
)
def test_an_embedders_input_is_truncated_or_refused_and_is_never_token_ids(http, path, field, truncates):
    long, ids = (
        http.post(path, json={"model": "embedder", field: one}) for one in ("a " * 600, [15339, 1917])
    )
    assert (long.status_code, "512 tokens" in long.text) == (200 if truncates else 400, True)
    assert ids.status_code == 400
    assert ("context_length_exceeded" in long.text) == (path in ("/v1/embeddings", "/embeddings"))


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embedding", "/api/embed"])
def test_input_type_reaches_the_embedder(http, path):
    reply = http.post(path, json={"model": "embedder", "input": "a", "input_type": "query"})
    assert "input_type had no effect" in reply.text
