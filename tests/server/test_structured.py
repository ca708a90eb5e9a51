"""Structured output and predicted output in /v1/chat/completions."""

import json

import openai
import pytest
from pydantic import BaseModel

import corral
from tests import tiny
from tests.serving import serving

ASK = {
    "model": "smol",
    "temperature": 0,
    "messages": [{"role": "user", "content": "Ada is 36. Answer in JSON."}],
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}


def test_a_schema_with_a_reference_keeps_its_key_order_streamed_or_whole(client):
    schema = {
        "$defs": {"Age": {"type": "integer", "minimum": 0, "maximum": 120}},
        "type": "object",
        "properties": {"zeta": {"$ref": "#/$defs/Age"}, "alpha": {"enum": ["Ada", "Bob"]}},
        "required": ["alpha", "zeta"],
    }
    reply = client.chat.completions.create(**ASK, response_format=schema_format(schema))
    record = json.loads(reply.choices[0].message.content)
    assert list(record) == ["zeta", "alpha"]
    assert 0 <= record["zeta"] <= 120
    assert reply.usage.completion_tokens_details.forced_tokens > 6
    stream = client.chat.completions.create(**ASK, response_format=schema_format(schema), stream=True)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in stream) == reply.choices[0].message.content
    )


def test_the_clients_own_parse(client):
    class Person(BaseModel):
        name: str
        age: int

    assert client.chat.completions.parse(**ASK, response_format=Person).choices[0].message.parsed.age == 36


def test_json_mode_makes_even_a_random_model_write_an_object(client):
    soon_over = {tiny.TOKENS.index(f"<0x{ord(character):02X}>"): 4 for character in '"}'}
    ask = ASK | {"model": "dense", "temperature": 1, "seed": 1, "n": 5, "logit_bias": soon_over}
    for choice in client.chat.completions.create(**ask, response_format={"type": "json_object"}).choices:
        assert isinstance(json.loads(choice.message.content), dict)


def test_fixed_white_space_does_not_derail_the_first_string_of_a_list(client):
    schema = {"type": "object", "properties": {"fruits": {"type": "array", "items": {"type": "string"}}}}
    ask = ASK | {"messages": [{"role": "user", "content": "List three fruits as JSON"}]}
    reply = client.chat.completions.create(
        **ask, response_format=schema_format(schema | {"required": ["fruits"]})
    )
    assert json.loads(reply.choices[0].message.content)["fruits"][0] == "apple"


@pytest.mark.parametrize(
    "extra", [{"regex": "yes|no"}, {"choices": ["yes", "no"]}, {"guided_choice": ["yes", "no"]}]
)
def test_patterns_and_choices(client, extra):
    assert client.chat.completions.create(**ASK, extra_body=extra).choices[0].message.content in ("yes", "no")


def test_forced_control_text_stays_text(client):
    reply = client.chat.completions.create(**ASK, extra_body={"choices": ["a<|im_end|>b"]})
    assert reply.choices[0].message.content == "a<|im_end|>b"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": schema_format({"type": "string", "pattern": "^([a-z$"})}, "regex"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "together"),
        ({"choices": []}, "choices"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_a_400(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(**ASK, stream=True, extra_body=fields)


TWINS = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


@pytest.mark.parametrize("model", ["dense", "scripted"], ids=["plain", "with reasoning"])
def test_a_reply_that_breaks_its_schema_is_an_error(client, model):
    ask = ASK | {"model": model, "response_format": schema_format(TWINS)}
    with pytest.raises(openai.UnprocessableEntityError, match="non-unique"):
        client.chat.completions.create(**ask)
    with pytest.raises(openai.APIError, match="non-unique"):
        list(client.chat.completions.create(**ask, stream=True))
    assert client.chat.completions.create(**ask, max_tokens=2).choices[0].finish_reason == "length"


def test_a_number_that_is_cut_short_is_no_error(client):
    begun = [*ASK["messages"], {"role": "assistant", "content": "1"}]
    ask = ASK | {"model": "dense", "messages": begun, "response_format": schema_format({"const": 12345})}
    (choice,) = client.chat.completions.create(**ask | {"max_tokens": 2}).choices
    assert (choice.message.content[-2:], choice.finish_reason) == ("23", "length")


def test_in_python_the_error_holds_the_reply(engine, dense):
    with pytest.raises(corral.ExtractionError) as raised:
        engine.chat(dense, "Hi", json_schema=TWINS)
    assert json.loads(raised.value.text) == [1, 1]


def test_a_prediction_is_drafted_and_changes_nothing(smol):
    ask = ASK | {
        "model": None,
        "messages": [{"role": "user", "content": "Describe the sea."}],
        "max_tokens": 60,
    }
    with corral.Engine(context=512, drafts=False, cache_disk=0) as engine:
        expected = engine.chat(smol, ask["messages"], temperature=0, max_tokens=60).text
    with serving(smol, "--context", 512, "--cache-disk", 0) as server:
        reply = server.openai.chat.completions.create(
            **ask, prediction={"type": "content", "content": expected}
        )
    assert reply.choices[0].message.content == expected
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
