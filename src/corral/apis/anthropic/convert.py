"""A body as the internal request."""

import json

from corral.apis.anthropic.protocol import MessagesRequest, messages, tools
from corral.apis.anthropic.stream import MessageWriter
from corral.apis.common.encoding import Json
from corral.apis.common.stream import PreparedRequest, left_out
from corral.chat.reasoning import switches
from corral.client import inputs
from corral.client.results import collect_tokens
from corral.config.chat import ChatOptions

# Claude Code's first system block. It differs between requests, and would keep them from sharing any prefix.
_BILLING = "x-anthropic-billing-header:"


def translate(model: str, body: MessagesRequest) -> PreparedRequest:
    form = body.output_config.format or body.output_format
    options = body.with_schema("output_config.format", form.schema_ if form else None) | _chat_options(body)
    writer = MessageWriter(model, body, _warnings(body))
    return writer.call(inputs.chat(_messages(body), options), stream=body.stream)


def count(_: str, body: MessagesRequest) -> PreparedRequest:
    return PreparedRequest(
        inputs.tokenize(_messages(body), False, _chat_options(body)),
        lambda events: {"input_tokens": len(collect_tokens(events))},
    )


def _messages(body: MessagesRequest) -> list[Json]:
    # Only the header's own line goes, since a proxy may have joined the blocks.
    texts = [
        block.text.partition("\n")[2] if block.text.startswith(_BILLING) else block.text
        for block in body.system
    ]
    system = [{"role": "system", "content": [*filter(None, texts)]}] if any(texts) else []
    return [*system, *messages(body.messages)]


def _chat_options(body: MessagesRequest) -> Json:
    choice = body.tool_choice
    choices = {"any": "required", "tool": {"names": [choice.name]}}
    return {
        "tools": [_function(tool) for tool in tools(body.tools, body.messages) if not _built_in(tool)],
        "tool_choice": choices.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    } | _thinking(body)


def _thinking(body: MessagesRequest) -> Json:
    """It is off unless it is asked for."""
    options = body.thinking_options
    thinks = switches(ChatOptions(**options)).get("enable_thinking")
    return options | {
        "reasoning_effort": (options["reasoning_effort"] or _effort(body)) if thinks else "none"
    }


def _effort(body: MessagesRequest) -> str:
    """The latest that was given. Thinking was asked for, so the template's default, which may be none, will not do."""
    efforts = [*(turn.output_config.effort for turn in reversed(body.messages)), body.output_config.effort]
    return next(filter(None, efforts), "medium")


def _function(tool: Json) -> Json:
    """Chat templates have no place for `input_examples`, so the description has them."""
    description, examples = tool.get("description") or "", tool.get("input_examples")
    if examples and isinstance(description, str):
        description = f"{description}\n\nExample inputs: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return tool | {"type": None, "description": description}


def _built_in(tool: Json) -> bool:
    return tool.get("type") not in (None, "custom")


def _warnings(body: MessagesRequest) -> list[str]:
    warnings = left_out([str(tool["type"]) for tool in tools(body.tools, body.messages) if _built_in(tool)])
    if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in body.context_management.edits):
        warnings.append("The edits of context_management were not made: the model saw the whole history.")
    return warnings
