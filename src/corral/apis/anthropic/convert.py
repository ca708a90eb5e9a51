"""Converts a request of the Messages API to Corral's request."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from corral.apis.anthropic.protocol import (
    Block,
    DefinedTool,
    MessagesRequest,
    Thinking,
    ToolChange,
    ToolResult,
    ToolUse,
    Turn,
    content_parts,
)
from corral.apis.anthropic.stream import MessageWriter
from corral.apis.common.encoding import Json
from corral.apis.common.reasoning import decode_reasoning
from corral.apis.common.stream import PreparedRequest, built_in_tool_warnings
from corral.client import inputs
from corral.client.results import collect_tokens
from corral.config.chat import ChatOptions

# Claude Code's first system block starts so. It differs between requests, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def translate(model: str, body: MessagesRequest) -> PreparedRequest:
    """Convert a request for a message."""
    output_format = body.output_config.format or body.output_format
    schema = output_format.schema_ if output_format else None
    options = body.options_with_schema("output_config.format", schema) | _chat_options(body)
    writer = MessageWriter(model, body, _warnings(body))
    return writer.prepare(inputs.chat(_conversation(body), options), stream=body.stream)


def count(_: str, body: MessagesRequest) -> PreparedRequest:
    """Convert a request to count the tokens of a message's prompt."""
    return PreparedRequest(
        inputs.tokenize(_conversation(body), False, _chat_options(body)),
        lambda events: {"input_tokens": len(collect_tokens(events))},
    )


def _conversation(body: MessagesRequest) -> list[Json]:
    """Return the system prompt and the turns as chat messages."""
    # Only the header's own line is dropped, since a proxy may have joined the blocks.
    texts = [
        block.text.partition("\n")[2] if block.text.startswith(_BILLING_HEADER) else block.text
        for block in body.system
    ]
    system = [{"role": "system", "content": [*filter(None, texts)]}] if any(texts) else []
    return [*system, *chat_messages(body.messages)]


def chat_messages(turns: Sequence[Turn]) -> Iterator[Json]:
    """Convert Anthropic's messages to Corral's.

    Consecutive messages of one role become one, as in Anthropic's service. Each tool result is a message of its own.
    """
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    visible = (turn for index, turn in enumerate(turns) if turn.clear_at == "never" or index >= last_user)
    for role, run in groupby(visible, lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.content]
        if role == "assistant":
            yield _assistant_message(blocks)
            continue
        results = [_tool_message(block) for block in blocks if isinstance(block, ToolResult)]
        yield from results
        if (parts := content_parts(blocks)) or (role == "user" and not results):
            yield {"role": role, "content": parts}


def _assistant_message(blocks: list[Block]) -> Json:
    reasoning = (
        block.thinking or decode_reasoning(block.signature) for block in blocks if isinstance(block, Thinking)
    )
    return {
        "role": "assistant",
        "content": content_parts(blocks),
        "reasoning_content": "\n".join(filter(None, reasoning)),
        "tool_calls": [
            {"id": block.id, "name": block.name, "arguments": block.input}
            for block in blocks
            if isinstance(block, ToolUse)
        ],
    }


def _tool_message(result: ToolResult) -> Json:
    parts = content_parts(result.content)
    if result.is_error:  # Chat templates have no place for this flag, so the text says it.
        parts.insert(0, "Error:")
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}


def _chat_options(body: MessagesRequest) -> Json:
    choice = body.tool_choice
    choices = {"any": "required", "tool": {"names": [choice.name]}}
    tools = current_tools(body.tools, body.messages)
    return {
        "tools": [_as_function(tool) for tool in tools if not _is_built_in(tool)],
        "tool_choice": choices.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    } | _reasoning_options(body)


def _reasoning_options(body: MessagesRequest) -> Json:
    """Return the chat options for reasoning, which in this API is off unless the request asks for it."""
    options = body.reasoning_options
    if not ChatOptions(**options).wants_reasoning:
        return options | {"reasoning_effort": "none"}
    return options | {"reasoning_effort": options["reasoning_effort"] or _effort(body)}


def _effort(body: MessagesRequest) -> str | None:
    """Return the latest effort that a message or the request gives."""
    efforts = [*(turn.output_config.effort for turn in reversed(body.messages)), body.output_config.effort]
    return next(filter(None, efforts), None)


def current_tools(declared: Iterable[Json], turns: Iterable[Turn]) -> list[Json]:
    """Return the request's tools, after the additions and removals that its messages make."""
    changes = [block for turn in turns for block in turn.content if isinstance(block, ToolChange)]
    defined = {
        change.tool.name: change.tool.definition for change in changes if isinstance(change.tool, DefinedTool)
    }
    removed = {change.tool.name: change.type == "tool_removal" for change in changes}
    known = [*(tool for tool in declared if str(tool.get("name")) not in defined), *defined.values()]
    return [tool for tool in known if not removed.get(str(tool.get("name")))]


def _as_function(tool: Json) -> Json:
    """Convert a tool's definition. Chat templates have no place for `input_examples`, so they join the description."""
    description, examples = tool.get("description") or "", tool.get("input_examples")
    if examples and isinstance(description, str):
        description = f"{description}\n\nExample inputs: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return tool | {"type": None, "description": description}


def _is_built_in(tool: Json) -> bool:
    return tool.get("type") not in (None, "custom")


def _warnings(body: MessagesRequest) -> list[str]:
    tools = current_tools(body.tools, body.messages)
    warnings = built_in_tool_warnings([str(tool["type"]) for tool in tools if _is_built_in(tool)])
    if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in body.context_management.edits):
        warnings.append("The edits of context_management were not made: the model saw the whole history.")
    return warnings
