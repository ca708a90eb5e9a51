"""The Responses API through OpenAI's own client, and the store of responses."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from corral.apis.common.errors import HttpError
from corral.apis.responses.store import ResponseStore, item_id
from corral.apis.responses.tools import CustomToolInput
from tests.server.weather import OSLO, named_events

WEATHER = {"type": "function", "name": "weather", "parameters": OSLO, "strict": False}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(given, **options):
        options = {"model": "scripted", "input": given, "max_output_tokens": 200} | options
        if request.param == "whole":
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            return list(stream)[-1].response

    return ask


def kinds(response):
    return [item.type for item in response.output]


def result(call, output="sun"):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}


def test_a_tool_loop_is_the_same_sent_again_referred_to_or_continued(ask):
    question = {"role": "user", "content": "Ponder"}
    first = ask([question], tools=[WEATHER])
    reasoning_item, _, call = first.output
    assert (first.status, kinds(first)) == ("completed", ["reasoning", "message", "function_call"])
    assert (reasoning_item.content[0].text, first.output_text) == ("A tool helps.", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert first.usage.output_tokens_details.reasoning_tokens > 0

    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        ask([question, *first.output, result(call)], tools=[WEATHER]),
        ask([question, *references, result(call)], tools=[WEATHER]),
        ask([result(call)], tools=[WEATHER], previous_response_id=first.id),
    ]
    assert {(second.output_text, second.usage.input_tokens) for second in seconds} == {
        ("It is sunny.", seconds[0].usage.input_tokens)
    }
    assert seconds[0].usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    third = ask("Hi", tools=[WEATHER], previous_response_id=seconds[2].id)
    assert third.usage.input_tokens_details.cached_tokens >= seconds[2].usage.input_tokens


def test_the_stream_has_every_event_in_order_and_in_openais_types(server):
    body = {"model": "scripted", "input": "Ponder", "tools": [WEATHER], "stream": True}
    events = named_events(server.http.post("/v1/responses", json=body))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)] == [
        *("created", "in_progress"),
        *part("reasoning_text"),
        *part("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    assert events[0]["response"]["output"] == []
    finished = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert finished == events[-1]["response"]["output"]
    pieces = [event["delta"] for event in events if event["type"].endswith("arguments.delta")]
    assert "".join(pieces) == finished[-1]["arguments"]


def test_parallel_calls_are_items_of_their_own(ask):
    tools = [WEATHER]
    assert [json.loads(call.arguments)["city"] for call in ask("Compare", tools=tools).output] == [
        "Oslo",
        "Oslo",
    ]
    assert kinds(ask("Compare", tools=tools, parallel_tool_calls=False)) == ["function_call"]


def test_a_call_comes_back_with_its_namespace(ask):
    tools = [
        {"type": "namespace", "name": name, "description": "", "tools": [WEATHER]} for name in ("land", "sea")
    ]
    choice = {"type": "function", "name": "weather", "namespace": "sea"}
    (call,) = ask("Hi", tools=tools, tool_choice=choice).output
    assert (call.namespace, call.name) == ("sea", "weather")


def test_allowed_tools_limit_the_choice(ask):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "tides"}]}
    (call,) = ask("Hi", tools=[WEATHER, WEATHER | {"name": "tides"}], tool_choice=choice).output
    assert call.name == "tides"


def test_a_custom_tool_gets_plain_text(ask):
    form = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [{"type": "custom", "name": "apply_patch", "format": form}]
    first = ask("Patch", tools=tools)
    (call,) = first.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", '+print("é")\n')
    assert "not enforced" in first.warning
    assert ask([result(call)], tools=tools, previous_response_id=first.id).output_text == "It is sunny."


@pytest.mark.parametrize("ascii_only", [False, True])
def test_free_text_is_the_same_however_it_is_cut(ascii_only):
    text = 'a "b" \\ \n é 🦩 \\u0041'
    written = json.dumps({"input": text}, ensure_ascii=ascii_only)
    for pieces in [written, *([written[:cut], written[cut:]] for cut in range(len(written)))]:
        assert "".join(map(CustomToolInput().feed, pieces)) == text


def test_a_built_in_tool_is_left_out_with_a_warning(ask):
    response = ask("Look", tools=[{"type": "web_search"}, WEATHER])
    assert (kinds(response), "'web_search'" in response.warning) == (["message", "function_call"], True)


def test_encoded_reasoning_reaches_the_next_prompt_without_its_text(client, ask):
    reasoning_item, message = ask("Think", include=["reasoning.encrypted_content"], store=False).output

    def size(*items):
        history = [{"role": "user", "content": "Think"}, *items, {"role": "user", "content": "Hi"}]
        return client.responses.input_tokens.count(model="scripted", input=history).input_tokens

    bare = {"type": "reasoning", "summary": [], "encrypted_content": reasoning_item.encrypted_content}
    assert size(bare, message) == size(reasoning_item, message) > size(message)
    foreign = bare | {"encrypted_content": "gAAAAAB"}
    assert size(foreign, foreign, message) == size(message)


def test_a_schema_applies_after_the_reasoning(ask):
    response = ask("Think", text={"format": {"type": "json_schema", "name": "place", "schema": OSLO}})
    assert (kinds(response), json.loads(response.output_text)) == (["reasoning", "message"], {"city": "Oslo"})
    assert kinds(ask("Think", reasoning={"effort": "none"})) == ["message"]


def test_a_reply_that_is_cut_is_incomplete(ask):
    response = ask("Hi", max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("Hello", "incomplete")


def test_too_long_a_conversation_is_truncated_only_on_request(ask):
    history = [{"role": role, "content": "x" * 500} for role in ["user", "assistant"] * 3 + ["user"]]
    response = ask(history, truncation="auto")
    assert (response.output_text, "was cut" in response.warning) == ("Hello there.", True)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        ask(history)


def test_instructions_are_counted_and_not_inherited(client, ask):
    def count(**options):
        return client.responses.input_tokens.count(model="scripted", input="Hi", **options).input_tokens

    instructed, plain = ask("Hi", instructions="Be brief."), ask("Hi")
    assert instructed.usage.input_tokens == count(instructions="Be brief.") > plain.usage.input_tokens
    assert count(previous_response_id=instructed.id) == count(previous_response_id=plain.id)


def test_a_stored_response_can_be_fetched_and_deleted(server, client):
    made = server.http.post("/v1/responses", json={"model": "scripted", "input": "Hi"}).json()
    Response.model_validate(made)
    assert server.http.get(f"/v1/responses/{made['id']}").json() == made
    client.responses.delete(made["id"])
    for gone in (made["id"], client.responses.create(model="scripted", input="Hi", store=False).id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(model="scripted", input="Hi", previous_response_id=gone)
        assert refusal.value.code == "previous_response_not_found"


def keep(store, name, size=0):
    response = {"id": f"resp_{name}", "output": [{"id": item_id("msg", f"resp_{name}", 0)}]}
    return store.keep(response, [{"content": "x" * size}])


def stored(store, name):
    try:
        return bool(store.item(item_id("msg", f"resp_{name}", 0)))
    except HttpError:
        return False


@pytest.mark.parametrize("bound", [{"most_responses": 2}, {"most_bytes": 2500}])
def test_the_store_drops_the_least_recently_used(bound):
    store = ResponseStore(**bound).for_tenant()
    for name in "ab":
        keep(store, name, 1000)
    store.conversation("resp_a")
    keep(store, "c", 1000)
    assert [stored(store, name) for name in "abc"] == [True, False, True]


def test_a_response_larger_than_the_store_evicts_nothing_and_tenants_are_apart():
    store = ResponseStore(most_bytes=2500)
    assert (keep(store.for_tenant("ann"), "a"), keep(store.for_tenant("ann"), "b", 3000)) == (True, False)
    assert (stored(store.for_tenant("ann"), "a"), stored(store.for_tenant("bob"), "a")) == (True, False)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "input is empty"),
        ({"input": 3}, "input: Input should be a valid list"),
        ({"input": [{"type": "function_call"}]}, "input.0.function_call.call_id"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.function_call.call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"input": [{"id": "msg_a_0"}] * 2}, "the same item twice"),
        ({"tools": [{"type": "function", "parameters": {}}]}, "each needs a name"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "only function and custom",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format of type json_schema needs"),
        ({"background": True}, "background is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, fields, cause):
    response = server.http.post("/v1/responses", json={"model": "scripted", "input": "Hi"} | fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text


def test_half_a_surrogate_pair_is_echoed(server):
    body = json.dumps({"model": "scripted", "input": "Hi", "metadata": {"note": "\ud83e"}})
    assert server.http.post("/v1/responses", content=body).json()["metadata"] == {"note": "\ud83e"}
