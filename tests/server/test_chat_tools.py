"""Tool calls and reasoning in /v1/chat/completions, whole and streamed."""

import json

import pytest

from tests.server.weather import OSLO


def tool(name="weather"):
    return {"type": "function", "function": {"name": name, "parameters": OSLO}}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(messages, **options):
        options = {"model": "scripted", "messages": messages, "max_tokens": 200} | options
        if request.param == "whole":
            return client.chat.completions.create(**options)
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    return ask


def calls(reply):
    made = reply.choices[0].message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)["city"]) for call in made]


def said(reply):
    message = reply.choices[0].message
    return getattr(message, "reasoning_content", None), message.content


def test_a_tool_loop(ask):
    first = ask(user("Ponder"), tools=[tool()])
    assert (said(first), calls(first)) == (("A tool helps.", "One moment."), [("weather", "Oslo")])
    assert first.choices[0].finish_reason == "tool_calls"

    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sun"}
    second = ask([*user("Ponder"), message, result], tools=[tool()])
    assert (said(second), second.choices[0].finish_reason) == ((None, "It is sunny."), "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("text", "choice", "expected"),
    [
        ("Hi", "auto", []),
        ("Hi", "required", [("weather", "Oslo")]),
        ("Compare", "none", []),
    ],
)
def test_tool_choice_is_obeyed(ask, text, choice, expected):
    assert calls(ask(user(text), tools=[tool()], tool_choice=choice)) == expected


def test_a_named_tool_is_called(ask):
    choice = {"type": "function", "function": {"name": "tides"}}
    assert calls(ask(user("Hi"), tools=[tool(), tool("tides")], tool_choice=choice)) == [("tides", "Oslo")]


def test_parallel_calls_can_be_turned_off(ask):
    tools = [tool()]
    both = ask(user("Compare"), tools=tools)
    assert calls(both) == [("weather", "Oslo"), ("weather", "Oslo")]
    assert len({call.id for call in both.choices[0].message.tool_calls}) == 2
    assert calls(ask(user("Compare"), tools=tools, parallel_tool_calls=False)) == [("weather", "Oslo")]


def test_each_delta_of_a_call_has_its_index_and_usage_comes_last(client):
    *chunks, last = client.chat.completions.create(
        model="scripted",
        messages=user("Compare"),
        tools=[tool()],
        stream=True,
        stream_options={"include_usage": True},
    )
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    joined = ["".join(delta.function.arguments for delta in deltas if delta.index == i) for i in (0, 1)]
    assert [*map(json.loads, joined)] == [{"city": "Oslo"}, {"city": "Oslo"}]
    assert [delta.index for delta in deltas if delta.id] == [0, 1]
    assert (last.choices, last.usage.completion_tokens > 0) == ([], True)


def test_the_older_functions_get_the_older_reply(ask):
    functions = [tool()["function"]]
    choice = ask(user("Compare"), functions=functions).choices[0]
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    history = [*user("Compare"), choice.message, {"role": "function", "name": "weather", "content": "sun"}]
    assert said(ask(history, functions=functions)) == (None, "It is sunny.")


def test_reasoning_comes_apart_and_is_counted(ask):
    reply = ask(user("Think"))
    assert said(reply) == ("Let me see.", "Hello there.")
    assert 2 <= reply.usage.completion_tokens_details.reasoning_tokens <= 4  # With its two tags at most.


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, " there."),
        ({"add_generation_prompt": False}, " there."),
        ({"add_generation_prompt": True}, "Hello there."),
        ({"continue_final_message": False}, "Hello there."),
    ],
)
def test_a_last_assistant_message_is_continued_unless_a_new_turn_is_asked_for(ask, fields, expected):
    history = [*user("Hi"), {"role": "assistant", "content": "Hello"}]
    assert said(ask(history, extra_body=fields)) == (None, expected)
