"""Converts a request of the Responses API, with the stored items that it names, to Corral's request."""

from functools import partial
from itertools import groupby

from pydantic import TypeAdapter

from corral.apis.common.encoding import Json
from corral.apis.common.history import Foreign
from corral.apis.common.stream import PreparedRequest
from corral.apis.openai.convert import input_tokens_reply
from corral.apis.responses.protocol import (
    AdditionalTools,
    CallItem,
    CallOutput,
    CustomCall,
    FunctionCall,
    Item,
    ItemReference,
    Message,
    ReasoningItem,
    ResponsesRequest,
)
from corral.apis.responses.store import TenantStore
from corral.apis.responses.stream import ResponsesWriter
from corral.apis.responses.tools import ToolSet, convert_tool_choice, flat_name
from corral.client import inputs
from corral.config.chat import ChatOptions
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Tokenize

_ITEMS = TypeAdapter(list[Item])
_DEFAULTS = ChatOptions(continue_final_message=False)


def translate(model: str, body: ResponsesRequest, stored: TenantStore) -> PreparedRequest:
    """Convert a request for a response. `stored` holds the caller's earlier responses, and will store this one."""
    items = _resolve_items(body, stored)
    tools = _tool_set(body, items)
    output_format = body.text.format if "format" in body.text.model_fields_set else None
    options = body.options_with_schema("text.format", output_format)
    options |= _chat_options(body, tools)
    if body.max_output_tokens is not None:
        options["max_tokens"] = body.max_output_tokens
    if body.truncation == "auto":
        options["truncate"] = True
    elif "truncation" in body.model_fields_set:
        options.setdefault("truncate", False)
    store = partial(stored.keep, history=_ITEMS.dump_python(items)) if body.store else None
    writer = ResponsesWriter(model, body, tools, store)
    return writer.prepare(inputs.chat(_messages(body, items), options, _DEFAULTS), stream=body.stream)


def count(_: str, body: ResponsesRequest, stored: TenantStore) -> PreparedRequest:
    """Convert a request to count the tokens of a response's prompt."""
    items = _resolve_items(body, stored)
    options = ChatOptions.from_keywords(_chat_options(body, _tool_set(body, items)))
    return PreparedRequest(
        Tokenize(Chat(inputs.conversation(_messages(body, items)), options, fallback=_DEFAULTS)),
        input_tokens_reply,
    )


def _resolve_items(body: ResponsesRequest, store: TenantStore) -> list[Item]:
    """Return the whole conversation: the previous response's items, then the input with references looked up."""
    referred = [item.id for item in body.input if isinstance(item, ItemReference)]
    if len(set(referred)) < len(referred):  # A small body could otherwise stand for a huge one.
        raise InvalidRequestError("input refers to the same item twice; give each once.")
    earlier = store.conversation(body.previous_response_id) if body.previous_response_id else []
    given = [store.item(item.id) if isinstance(item, ItemReference) else item for item in body.input]
    return _ITEMS.validate_python([*earlier, *given])


def _tool_set(body: ResponsesRequest, items: list[Item]) -> ToolSet:
    return ToolSet(
        body.tools, (tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools)
    )


def _chat_options(body: ResponsesRequest, tools: ToolSet) -> Json:
    """Return the chat options that the request sets. The others are left to the model file."""
    options = body.given(ChatOptions) | body.reasoning_options | {"tools": tools.functions or None}
    if "tool_choice" in options:
        options["tool_choice"] = convert_tool_choice(body.tool_choice)
    return options


def _messages(body: ResponsesRequest, items: list[Item]) -> list[Json]:
    """Convert the instructions and the items to chat messages.

    The assistant's reasoning, text and tool calls are separate items, but a chat template needs them as one turn.
    """
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for from_assistant, run in groupby(items, _is_from_assistant):
        if from_assistant:
            messages.append(_assistant_message(list(run)))
        else:
            messages += filter(None, map(_other_message, run))
    if not messages:
        raise InvalidRequestError("input is empty; give text or at least one item.")
    return messages


def _is_from_assistant(item: Item) -> bool:
    if isinstance(item, Message):
        return item.role == "assistant"
    if isinstance(item, Foreign):
        return item.original_type.endswith("_call")
    return isinstance(item, ReasoningItem | CallItem)


def _assistant_message(items: list[Item]) -> Json:
    reasoning = (item.text for item in items if isinstance(item, ReasoningItem))
    return {
        "role": "assistant",
        "content": [part for item in items if isinstance(item, Message | Foreign) for part in item.parts()],
        "reasoning_content": "\n".join(filter(None, reasoning)),
        "tool_calls": [
            {"id": item.call_id, "name": flat_name(item.name, item.namespace), "arguments": item.arguments}
            for item in items
            if isinstance(item, FunctionCall | CustomCall)
        ],
    }


def _other_message(item: Item) -> Json | None:
    """Convert an item that is not the assistant's. An item that only adds tools gives no message."""
    match item:
        case Message():
            return {"role": item.role, "content": item.parts()}
        case Foreign():
            return {"role": "user", "content": item.parts()}
        case CallOutput():
            return {
                "role": "tool",
                "tool_call_id": item.call_id,
                "content": [one for part in item.output for one in part.parts()],
            }
    return None
