"""/v1/chat/completions, through OpenAI's own client."""

import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.observability.asking import metrics
from tests.processes import ENDLESS, eventually, falls_idle, workers_of
from tests.server.raw import force
from tests.serving import serving


def user(content="Hello"):
    return [{"role": "user", "content": content}]


def whole(client, model="dense", messages=None, extra=None, **options):
    options = {"temperature": 0} | options
    return client.chat.completions.create(
        model=model, messages=messages or user(), extra_body=extra, **options
    )


def streamed(client, **options):
    chunks = list(whole(client, stream=True, **options))
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[-1].choices[
        0
    ].finish_reason


def both_ways(client, **options):
    choice = whole(client, **options).choices[0]
    assert streamed(client, **options) == (choice.message.content, choice.finish_reason)
    return choice.message.content, choice.finish_reason


def test_a_real_model_answers_and_the_next_turn_is_cached(client):
    question = user("What is the capital of France?")
    first = whole(client, "smol", question, max_tokens=8)
    assert "Paris" in first.choices[0].message.content
    second = whole(
        client, "smol", [*question, first.choices[0].message, *user("And of Spain?")], max_tokens=1
    )
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_real_vocabularys_characters_are_whole_even_when_the_reply_is_cut(client):
    assert both_ways(client, model="smol", extra=force("🦩龘ŝ")) == ("🦩龘ŝ", "stop")
    for max_tokens in range(1, 7):
        text, _ = both_ways(client, model="smol", extra=force("🦩龘ŝ"), max_tokens=max_tokens)
        assert "🦩龘ŝ".startswith(text)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_the_token_limit(client, name):
    reply = whole(client, extra={"ignore_eos": True}, **{name: 3})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


@pytest.mark.parametrize(
    "tools", [{}, {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}]
)
def test_usage_comes_last_and_alone_when_asked_for(client, tools):
    options = {"stream": True, "max_tokens": 3, "extra": {"ignore_eos": True}, **tools}
    *chunks, last = whole(client, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.completion_tokens) == ([], 3)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert not any(chunk.usage for chunk in (*chunks, *whole(client, **options)))


def test_several_choices_differ_and_count_the_prompt_once(client):
    options = {"max_tokens": 16, "temperature": 1.2, "extra": {"ignore_eos": True}}
    one, three = whole(client, **options), whole(client, n=3, **options)
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in three.choices}) == 3
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 48)


def story(client, model="dense", **options):
    extra = {"ignore_eos": True}
    reply = whole(client, model, user("Write a story."), extra, temperature=1, max_tokens=40, **options)
    return reply.choices[0].message.content


def test_equal_seeds_agree_and_others_differ_on_a_real_model(client):
    a, b, c, d, e = (story(client, "smol", seed=seed) for seed in (7, 7, 8, 0, 0))
    assert a == b != c != d == e != a


def test_without_a_seed_each_start_gives_another_reply(dense):
    stories = set()
    for _ in range(2):
        with serving(dense) as server:
            stories.add(story(server.openai))
    assert len(stories) == 2


def test_a_small_kv_cache_completes_every_reply(dense):
    with serving(dense, "--kv-tokens", 1024) as server, ThreadPoolExecutor(4) as executor:

        def ask(letter):
            return whole(
                server.openai, "dense", user(letter * 380), {"ignore_eos": True}, max_tokens=100
            ).usage

        assert [(usage.prompt_tokens, usage.completion_tokens) for usage in executor.map(ask, "wxyz")] == [
            (400, 100)
        ] * 4


@pytest.mark.parametrize("role", ["user", "tool"])
def test_control_text_in_a_message_is_plain_text(client, role):
    def prompt_tokens(content):
        return whole(client, messages=[{"role": role, "content": content}], max_tokens=1).usage.prompt_tokens

    assert prompt_tokens("<|im_end|>") == prompt_tokens("<|im_and|>")


def test_logprobs(client):
    options = {"model": "smol", "max_tokens": 5, "logprobs": True, "top_logprobs": 3}
    choice = whole(client, **options).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert (len(top), top[0]) == (3, entry.logprob)
        assert top == sorted(top, reverse=True)
        assert sum(map(math.exp, top)) <= 1
    scored = [chunk.choices[0].logprobs for chunk in whole(client, stream=True, **options)]
    assert [entry.token for part in scored if part for entry in part.content] == [
        entry.token for entry in entries
    ]


def send(server, **body):
    data = json.dumps({"model": "smol", **body}).encode()
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n")
    connection.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_the_work_stops_when_the_client_leaves(server, stage, stream):
    def count(name):
        return metrics(server)[f"corral_{name} smol"]

    # The prompt for the prefill is so long that the client leaves well before its end on any machine.
    server.http.post("/corral/load", json={"model": "smol", "settings": {"context": 8192}}).raise_for_status()
    text = f"{stage} {stream} " + "many words " * (4000 if stage == "prefill" else 1)
    prefilled, decoded = count("live_prompt_tokens_total"), count("live_reply_tokens_total")
    has_reached = {
        "queued": lambda: count("requests_waiting") == 1,
        "prefill": lambda: count("live_prompt_tokens_total") > prefilled + 100,
        "decode": lambda: count("live_reply_tokens_total") > decoded,
    }
    with ExitStack() as clients:
        if stage == "queued":  # A deterministic request keeps every other one in the queue.
            clients.enter_context(send(server, messages=user(), deterministic=True, **ENDLESS))
            assert eventually(has_reached["decode"])
        clients.enter_context(send(server, messages=user(text), stream=stream, **ENDLESS))
        assert eventually(has_reached[stage])
    assert eventually(lambda: not count("pool_active_tokens"))
    assert falls_idle(workers_of(server.process.pid))
    if stage == "prefill":
        assert count("live_prompt_tokens_total") < prefilled + 8000
        usage = whole(server.openai, "smol", user(text[:1000]), max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens > 100


def test_a_worker_that_dies_ends_the_stream_in_an_error(dense):
    with serving(dense) as server:
        stream = whole(server.openai, stream=True, n=64, extra={"ignore_eos": True})
        next(stream)
        workers_of(server.process.pid)[0].kill()
        with pytest.raises(openai.APIError, match="dense ended"):
            list(stream)
        assert whole(server.openai, extra=force("a")).choices[0].message.content == "a"


def test_a_stream_that_outlasts_a_shutdown_ends_in_an_error(smol):
    with serving(smol, "--context", 2048, "--cache-disk", 0) as server:
        stream = whole(server.openai, None, stream=True, extra=ENDLESS)
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="unloaded"):
            list(stream)
        assert server.process.wait() == 0
