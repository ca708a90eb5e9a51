"""A body, and the stored items that it names, as the internal request."""

from functools import partial

from pydantic import TypeAdapter

from corral.apis.common.encoding import Json
from corral.apis.common.stream import PreparedRequest
from corral.apis.responses.protocol import Item, MoreTools, Reference, ResponsesRequest, messages
from corral.apis.responses.store import TenantStore
from corral.apis.responses.stream import ResponsesWriter
from corral.apis.responses.tools import ToolSet, tool_choice
from corral.client import inputs
from corral.client.results import collect_tokens
from corral.config.chat import ChatOptions
from corral.core.errors import InvalidRequestError

_ITEMS = TypeAdapter(list[Item])


def translate(model: str, body: ResponsesRequest, shelf: TenantStore) -> PreparedRequest:
    items = _conversation(body, shelf)
    toolbox = _toolbox(body, items)
    options = body.with_schema("text.format", body.text.format.enforced) | _chat_options(body, toolbox)
    if body.max_output_tokens is not None:
        options["max_tokens"] = body.max_output_tokens
    if body.truncation == "auto":
        options["truncate"] = True
    keep = partial(shelf.keep, history=_ITEMS.dump_python(items)) if body.store else None
    writer = ResponsesWriter(model, body, toolbox, keep)
    return writer.call(inputs.chat(_messages(body, items), options), stream=body.stream)


def count(_: str, body: ResponsesRequest, shelf: TenantStore) -> PreparedRequest:
    items = _conversation(body, shelf)
    return PreparedRequest(
        inputs.tokenize(_messages(body, items), False, _chat_options(body, _toolbox(body, items))),
        lambda events: {"object": "response.input_tokens", "input_tokens": len(collect_tokens(events))},
    )


def _conversation(body: ResponsesRequest, shelf: TenantStore) -> list[Item]:
    referred = [item.id for item in body.input if isinstance(item, Reference)]
    if len(set(referred)) < len(referred):  # A small body could otherwise stand for a huge one.
        raise InvalidRequestError("input refers to the same item twice; give each once.")
    earlier = shelf.conversation(body.previous_response_id) if body.previous_response_id else []
    given = [shelf.item(item.id) if isinstance(item, Reference) else item for item in body.input]
    return _ITEMS.validate_python([*earlier, *given])


def _messages(body: ResponsesRequest, items: list[Item]) -> list[Json]:
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if not (turns := system + messages(items)):
        raise InvalidRequestError("input is empty; give text or at least one item.")
    return turns


def _toolbox(body: ResponsesRequest, items: list[Item]) -> ToolSet:
    return ToolSet(
        [*body.tools, *(tool for item in items if isinstance(item, MoreTools) for tool in item.tools)]
    )


def _chat_options(body: ResponsesRequest, toolbox: ToolSet) -> Json:
    return (
        body.given(ChatOptions)
        | body.thinking_options
        | {
            "tools": toolbox.functions,
            "tool_choice": tool_choice(body.tool_choice),
            "continue_final_message": body.continue_final_message,
        }
    )
