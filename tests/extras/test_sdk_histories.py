"""A history goes on with any item, block or message that the types of the official SDKs describe."""

import json
import types
from collections.abc import Iterable, Mapping
from typing import Literal, Union, get_args, get_origin

import pytest
from anthropic.types import ContentBlockParam
from anthropic.types.beta import BetaContentBlockParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from tests import scripted
from tests.server.entrypoints import user
from tests.serving import serving

MAX_DEPTH = 3
ASSISTANTS_BLOCKS = ("thinking", "redacted_thinking", "tool_use")


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    model = scripted.write(tmp_path_factory.mktemp("histories") / "dense.gguf")
    with serving(model, "--context", 4096, "--threads", 1) as server:
        yield server.http


def examples(kind, depth=0):
    """Return values of a type, among which each member of each of its unions occurs, down to `MAX_DEPTH`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return [
            value for member in arguments if member is not type(None) for value in examples(member, depth)
        ]
    if origin is Literal:
        return list(arguments[:1])
    if is_typeddict(kind):
        fields = (
            {name: examples(hint, depth + 1) for name, hint in get_type_hints(kind).items()}
            if depth < 6
            else {}
        )
        first = {name: values[0] for name, values in fields.items()}
        others = [first | {name: value} for name, values in fields.items() for value in values[1:]]
        return [first, *others] if depth < MAX_DEPTH else [first]
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return [{}]
    if isinstance(origin, type) and issubclass(origin, Iterable):
        return [[value] for value in examples(arguments[0], depth)]
    return [{int: 1, float: 1.0, bool: True, object: {}}.get(kind, "x")]


def distinct(*kinds):
    return list({json.dumps(value): value for kind in kinds for value in examples(kind)}.values())


def refusals(http, path, bodies):
    replies = ((body, http.post(path, json=body | {"max_tokens": 0})) for body in bodies)
    return [(reply.text, body) for body, reply in replies if reply.is_error]


def test_every_item_of_the_responses_api(http):
    items = distinct(ResponseInputItemParam, BetaResponseInputItemParam)
    items = [item for item in items if item["type"] != "item_reference"]  # It needs a stored response.
    assert len({item["type"] for item in items}) > 35
    assert (
        refusals(http, "/v1/responses", ({"input": [*user("Hi"), item, *user("Go on")]} for item in items))
        == []
    )


def test_every_block_of_anthropics_api(http):
    blocks = distinct(ContentBlockParam, BetaContentBlockParam)
    blocks = [block for block in blocks if isinstance(block, dict)]  # The others are the classes of replies.
    assert len({block["type"] for block in blocks}) > 20
    turns = [
        {"role": role, "content": [block]}
        for block in blocks
        for role in ("user", "assistant")
        if block["type"] not in (ASSISTANTS_BLOCKS if role == "user" else ["tool_result"])
    ]
    assert (
        refusals(http, "/v1/messages", ({"messages": [*user("Hi"), turn, *user("Go on")]} for turn in turns))
        == []
    )


def test_every_message_of_chat_completions(http):
    messages = distinct(ChatCompletionMessageParam)
    assert len(messages) > 15
    bodies = ({"messages": [*user("Hi"), message, *user("Go on")]} for message in messages)
    assert refusals(http, "/v1/chat/completions", bodies) == []
