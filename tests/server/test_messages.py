"""Anthropic's Messages API, through Anthropic's own client."""

import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

from corral.apis.anthropic.convert import chat_messages, current_tools
from corral.apis.anthropic.protocol import Turn
from corral.client.inputs import conversation
from tests.server.weather import OSLO, named_events

WEATHER = {"name": "weather", "input_schema": OSLO}
THINKING = {"type": "enabled", "budget_tokens": 100}


def user(*blocks):
    return {"role": "user", "content": [text(block) if isinstance(block, str) else block for block in blocks]}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def ask(*messages, **options):
        turns = [user(message) if isinstance(message, str) else message for message in messages]
        options = {"model": "scripted", "messages": turns, "max_tokens": 200} | options
        if request.param == "whole":
            return server.anthropic.messages.create(**options)
        with server.anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def said(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [getattr(block, fields[block.type]) for block in message.content]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize(("display", "shown"), [("summarized", "A tool helps."), ("omitted", "")])
def test_a_tool_loop_keeps_its_reasoning_and_its_cache(server, ask, display, shown):
    options = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    first = ask("Ponder", **options)
    assert (said(first), first.stop_reason) == ([shown, "One moment.", {"city": "Oslo"}], "tool_use")
    assert first.usage.output_tokens_details.thinking_tokens > 0

    def history(blocks):
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "sun"}
        return [user("Ponder"), {"role": "assistant", "content": blocks}, user(result)]

    def count(blocks):
        return server.anthropic.messages.count_tokens(model="scripted", messages=history(blocks), **options)

    second = ask(*history(first.content), **options)
    assert (said(second), second.stop_reason) == (["It is sunny."], "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first)
    plain, rest = {"type": "thinking", "thinking": "A tool helps.", "signature": ""}, first.content[1:]
    assert prompt_tokens(second) == count([plain, *rest]).input_tokens != count(rest).input_tokens


def test_the_stream_has_every_event_in_order_and_in_anthropics_types(server):
    body = {"model": "scripted", "messages": [user("Ponder")], "tools": [WEATHER], "thinking": THINKING}
    events = named_events(server.http.post("/v1/messages?beta=true", json=body | {"stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    steps = [(event.get("index"), event.get("delta", {}).get("type", event["type"])) for event in events]

    def block(index, *deltas):
        return [(index, step) for step in ("content_block_start", *deltas, "content_block_stop")]

    assert [step for step, _ in groupby(steps)] == [
        (None, "message_start"),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        *[(None, "message_delta"), (None, "message_stop")],
    ]


def test_tool_choice_is_obeyed(ask):
    tools = [WEATHER, WEATHER | {"name": "tides", "type": "custom"}]
    assert said(ask("Compare", tools=tools)) == [{"city": "Oslo"}, {"city": "Oslo"}]
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert said(ask("Compare", tools=tools, tool_choice=one)) == [{"city": "Oslo"}]
    assert ask("Hi", tools=tools, tool_choice={"type": "tool", "name": "tides"}).content[0].name == "tides"
    assert ask("Hi", tools=tools, tool_choice={"type": "any"}).stop_reason == "tool_use"
    assert ask("Compare", tools=tools, tool_choice={"type": "none"}).stop_reason == "end_turn"


def test_the_model_sees_a_tools_examples(ask):
    tool = WEATHER | {"description": "Forecasts.", "input_examples": [{"city": "Tromsø"}]}
    prompt = ask("Hi", tools=[tool], extra_body={"echo": True}).content[0].text
    assert json.dumps('Forecasts.\n\nExample inputs: [{"city": "Tromsø"}]', ensure_ascii=False) in prompt


def test_reasoning_is_off_unless_asked_for_and_keeps_to_its_budget(ask):
    assert said(ask("Think")) == said(ask("Think", thinking={"type": "disabled"})) == ["Hello there."]
    assert said(ask("Think", thinking=THINKING)) == ["Let me see.", "Hello there."]
    assert said(ask("Think", thinking=THINKING | {"budget_tokens": 1}))[0].strip() == "Let me"


def test_a_schema_applies_after_the_reasoning(ask):
    config = {"effort": "high", "format": {"type": "json_schema", "schema": OSLO}}
    reasoning, answer = said(ask("Think", thinking=THINKING, output_config=config))
    assert (reasoning, json.loads(answer)) == ("Let me see.", {"city": "Oslo"})


def test_each_ending_has_its_reason(ask):
    def ending(message):
        return said(message), message.stop_reason, message.stop_sequence

    assert ending(ask("Hi", stop_sequences=["lo th"])) == (["Hel"], "stop_sequence", "lo th")
    assert ending(ask("Hi", max_tokens=1)) == (["Hello"], "max_tokens", None)
    for most in (200, None):
        full = ask("x" * 2000, extra_body={"ignore_eos": True, "max_tokens": most})
        assert full.stop_reason == "model_context_window_exceeded"


def test_a_call_that_is_cut_has_the_values_that_are_complete(ask):
    note = {"type": "string", "minLength": 500}
    schema = OSLO | {"properties": OSLO["properties"] | {"note": note}, "required": ["city", "note"]}
    cut = ask("Ramble", tools=[WEATHER | {"input_schema": schema}], max_tokens=20)
    assert (said(cut), cut.stop_reason) == ([{"city": "Oslo"}], "max_tokens")


@pytest.mark.parametrize("edit", [{"cutstrings": "will "}, {"trimsuffix": "look.!"}], ids=str)
def test_text_that_an_edit_held_back_comes_before_the_call(ask, edit):
    blocks = ask("Look", tools=[WEATHER], extra_body=edit).content
    assert ([block.type for block in blocks], blocks[0].text[-5:]) == (["text", "tool_use"], "look.")


def test_a_last_assistant_message_is_continued(ask):
    assert said(ask("Hi", {"role": "assistant", "content": "Hello"})) == [" there."]


def test_the_billing_header_is_dropped_so_the_prefix_is_reused(ask):
    def with_header(value):
        return ask("Hi", system=[text(f"x-anthropic-billing-header: cch={value};"), text("Be brief.")])

    first, second = with_header("1"), with_header("23456")
    assert prompt_tokens(first) == prompt_tokens(ask("Hi", system="Be brief.")) > prompt_tokens(ask("Hi"))
    assert second.usage.input_tokens == 1


def test_what_is_left_undone_gets_a_warning(server):
    def warning(**fields):
        body = {"model": "scripted", "messages": [user("Hi")]} | fields
        return server.http.post("/v1/messages", json=body).json().get("warning")

    assert "'web_search_20250305'" in warning(tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert "context_management" in warning(
        context_management={"edits": [{"type": "clear_tool_uses_20250919"}]}
    )
    assert not warning(context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})


def test_blocks_become_messages_without_losing_text():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}
    failure = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [text("No."), image]}
    turns = [
        user(document),
        user("Why?"),
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        user(failure, "Again."),
    ]
    function = {"name": "f", "arguments": '{"x": 1}'}
    assert conversation([*chat_messages([*map(Turn.model_validate, turns)])]) == [
        {"role": "user", "content": "Notes\nRain.\nWhy?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a", "type": "function", "function": function}],
        },
        {
            "role": "tool",
            "tool_call_id": "a",
            "content": ["Error:", "No.", {"image": "data:image/png;base64,AAAA"}],
        },
        {"role": "user", "content": "Again."},
    ]


def test_system_messages_can_change_the_tools_and_can_expire():
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    changes = [
        change("removal", type="tool_reference", name="weather"),
        change("addition", type="tool_definition", definition={"name": "moon"}),
    ]
    old, new = (
        {"role": "system", "content": words, "clear_at": "next_user_message"} for words in ("Old", "New")
    )
    turns = [user("A"), old, {"role": "system", "content": changes}, user("B"), new]
    turns = [*map(Turn.model_validate, turns)]
    assert current_tools([WEATHER, {"name": "tides"}], turns) == [{"name": "tides"}, {"name": "moon"}]
    assert [message["content"] for message in chat_messages(turns)] == [["A"], ["B"], ["New"]]


def test_a_long_prompt_is_refused_in_anthropics_words_and_a_large_max_tokens_is_not(server, ask):
    size = server.anthropic.messages.count_tokens(model="scripted", messages=[user("x" * 3000)]).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {size} tokens > 2047 maximum"):
        ask("x" * 3000)
    with pytest.raises(anthropic.BadRequestError, match=r"> 99 maximum.*raise max_context_length"):
        ask("x" * 3000, extra_body={"max_context_length": 100})
    assert said(ask("Hi", max_tokens=64000, timeout=60)) == ["Hello there."]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "nothing"}, 404, "nothing"),
        ({"messages": []}, 400, "messages: "),
        ({"messages": [user({"text": "Hi"})]}, 400, "messages.0.content.0: Unable to extract tag"),
        ({"messages": [user({"type": "tool_use", "id": "a", "name": "f"})]}, 400, "of the role user"),
        (
            {"messages": [user({"type": "document", "source": {"type": "url", "url": "a.pdf"}})]},
            400,
            "type 'PDF', which is not supported",
        ),
        ({"tool_choice": {"type": "tool"}}, 400, "needs a name"),
        ({"tools": [{"input_schema": {}}]}, 400, "tools.0.name"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers is not supported"),
    ],
)
def test_errors_have_anthropics_shape(server, fields, status, cause):
    response = server.http.post("/v1/messages", json={"model": "scripted", "messages": [user("Hi")]} | fields)
    body, kind = response.json(), {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]


def test_an_unknown_route_has_anthropics_error_shape(server):
    with pytest.raises(anthropic.NotFoundError, match="no such route") as refusal:
        server.anthropic.messages.batches.list()
    assert refusal.value.body["error"]["type"] == "not_found_error"
