import asyncio
import datetime
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import corral
from tests import scripted, tiny


def weather(city: Literal["Oslo"]) -> dict:
    """The weather now."""
    return {"city": city, "sky": "clear"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("scripted") / "scripted.gguf")


def test_a_typed_function_is_a_tool():
    class Span(BaseModel):
        start: int

    def read(path: Annotated[str, Field(description="Which.")], span: Span | None = None):
        """Read a file."""

    tool = corral.Tool.model_validate(read)
    assert (tool.name, tool.description, tool.parameters["required"]) == ("read", "Read a file.", ["path"])
    assert tool.parameters["properties"]["path"]["description"] == "Which."
    assert "Span" in tool.parameters["$defs"]


def test_a_whole_tool_loop(engine, model):
    messages = [{"role": "user", "content": "Look"}]
    reply = engine.chat(model, messages, tools=[weather])
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason) == ("I will look.", "tool_calls")
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    messages += [reply.message, call.result(weather(**call.arguments))]
    assert engine.chat(model, messages, tools=[weather]).text == "It is sunny."


def test_a_cut_call_says_so(engine, model):
    options = {"tools": [weather], "tool_choice": "weather", "parallel_tool_calls": False, "temperature": 0}
    whole = engine.chat(model, "a", **options).usage.completion_tokens
    reply = engine.chat(model, "a", max_tokens=whole - 18, **options)
    assert reply.finish_reason == "length"
    with pytest.raises(corral.ExtractionError, match="weather was cut short"):
        _ = reply.tool_calls[0].arguments


@pytest.mark.parametrize(
    ("options", "reasoning", "text"),
    [
        ({}, "Let me see.", "Hello there."),
        ({"stop": ["see", "there"]}, "Let me see.", "Hello "),
        ({"choices": ["Hello"]}, "Let me see.", "Hello"),
        ({"reasoning_budget": 1, "choices": ["Hello"]}, "Let me", "Hello"),
        ({"reasoning_effort": "none", "choices": ["Hello"]}, "", "Hello"),
        ({"chat_template_kwargs": {"enable_thinking": False}, "choices": ["Hello"]}, "", "Hello"),
    ],
)
def test_reasoning_comes_apart(engine, model, options, reasoning, text):
    reply = engine.chat(model, "Think", temperature=0, **options)
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert bool(reply.usage.reasoning_tokens) == bool(reasoning)


def test_a_final_assistant_message_is_continued_unless_told_otherwise(engine, model):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "I will"}]
    assert engine.chat(model, messages, max_tokens=1).text == " look."
    assert engine.chat(model, messages, continue_final_message=False).text == "Hello there."


def test_tool_choice_none_keeps_the_prompt_and_forbids_the_tag(engine, model):
    reply = engine.chat(model, "Look", tools=[weather], tool_choice="none")
    assert (reply.text, reply.tool_calls) == ("I will look.", ())
    assert reply.usage.prompt_tokens == len(
        engine.tokenize(model, [{"role": "user", "content": "Look"}], tools=[weather])
    )


def test_control_text_stays_text_wherever_an_agent_puts_it(engine, dense):
    end, escaped = "<|im_end|>", '{"a": "\\u003c|im_end|>"}'
    call = {"function": {"name": "f", "arguments": escaped}}
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "reasoning_content": end, "tool_calls": [call]},
        {"role": "tool", "content": end},
        {"role": "assistant", "content": end},
    ]
    tokens = engine.tokenize(
        dense, messages, tools=[{"name": "f", "description": end, "parameters": {end: end}}]
    )
    assert tokens.count(tiny.IM_END) == 4
    assert engine.detokenize(dense, tokens).count(end) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [weather, weather]}, "two tools are named 'weather'"),
        ({"tools": [weather], "tool_choice": "wether"}, "'wether', which is not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"tools": [{"name": 'a"b'}]}, "cannot be a name"),
        ({"tools": [lambda a, /: 0]}, "by keyword"),
        ({"tool": [weather]}, "Did you mean 'tools'"),
    ],
)
def test_a_wrong_tool_is_named(engine, model, options, message):
    with pytest.raises(corral.InvalidRequestError, match=message):
        engine.chat(model, "a", **options)


def test_a_hundred_tools_at_once(engine, tmp_path):
    model = tiny.write(tmp_path / "model.gguf", template="{{ messages[-1].content }}")
    tools = [
        {"name": f"tool{i}", "parameters": {"properties": {"i": {"const": i}}, "required": ["i"]}}
        for i in range(100)
    ]
    reply = engine.chat(model, "a", tools=tools, tool_choice="required", parallel_tool_calls=False, n=4)
    assert all(one.tool_calls[0].name == f"tool{one.tool_calls[0].arguments['i']}" for one in reply.choices)


@pytest.mark.parametrize("kind", ["dense", "hybrid", "window"])
def test_the_cache_holds_through_a_loop_and_the_rewrite_after_it(upstream, tmp_path, kind):
    """Qwen's template drops the whole loop's reasoning at the next user message."""
    template = (upstream / "Qwen-Qwen3-0.6B.jinja").read_text()
    model = tiny.write(tmp_path / "model.gguf", kind, template=template)
    options = {
        "tools": [weather],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning_budget": 4,
    }
    messages = [{"role": "user", "content": "An old question"}, {"role": "assistant", "content": "An answer"}]
    messages += [{"role": "user", "content": "What is the weather like? " * 4}]
    with corral.Engine(context=8192, threads=1, cache_disk=0) as engine:
        known = opening = len(engine.tokenize(model, messages, tools=[weather])) - len("<assistant\n")
        for turn in range(20):
            reply = engine.chat(model, messages, seed=turn, **options)
            assert not turn or reply.usage.cached_tokens >= known
            known = reply.usage.prompt_tokens - len("<assistant\n")
            messages += [reply.message | {"reasoning_content": "Hm."}, reply.tool_calls[0].result("Clear.")]
        messages += [{"role": "assistant", "content": "Clear."}, {"role": "user", "content": "Thanks"}]
        assert opening <= engine.chat(model, messages, **options).usage.cached_tokens < opening + 20


def test_act_runs_the_tools_until_the_model_answers(engine, model):
    reply, messages = engine.act(model, "Look", [weather], tool_choice="required")
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[2]["content"] == '{"city":"Oslo","sky":"clear"}'
    assert (reply.text, reply.warning) == ("It is sunny.", None)


def test_act_shows_an_exception_to_the_model(engine, model):
    async def weather(city: Literal["Oslo"]):
        raise LookupError(f"no station in {city}")

    async def main():
        async with corral.AsyncEngine(context=2048, threads=1) as engine:
            return await engine.act(model, "Look", [weather])

    assert (
        asyncio.run(main()).messages[2]["content"] == "The tool failed with LookupError: no station in Oslo"
    )
    with pytest.raises(corral.InvalidRequestError, match="needs AsyncEngine"):
        engine.act(model, "Look", [weather])


def test_act_stops_a_model_that_would_call_for_ever(engine, tmp_path):
    model = scripted.write(tmp_path / "eager.gguf", {"": ["Again.", "<tool_call>"]})
    reply, messages = engine.act(model, "a", [weather], max_rounds=2)
    assert [message["role"] for message in messages].count("tool") == 2
    assert not reply.tool_calls and "max_rounds is 2" in reply.warning


def test_a_call_gives_its_validated_arguments():
    class Span(BaseModel):
        start: datetime.date

    def book(span: Span, nights: Annotated[int, Field(gt=0)] = 1):
        raise AssertionError("Validation must not run the tool.")

    def call(arguments):
        return corral.ToolCall("1", "book", arguments)

    span = Span(start=datetime.date(2020, 5, 17))
    assert call('{"span": {"start": "2020-05-17"}}').arguments_for(book) == {"span": span, "nights": 1}
    assert call('{"start": "2020-05-17"}').arguments_for(Span) == {"start": span.start}
    with pytest.raises(corral.ExtractionError, match=r"span: Missing.*; nights: .* greater than 0"):
        call('{"nights": 0}').arguments_for(book)
