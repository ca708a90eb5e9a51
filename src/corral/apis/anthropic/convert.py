"""Converts a request of the Messages API to Corral's request."""

import json
from collections.abc import Iterable, Iterator, Sequence

from corral.apis.anthropic.protocol import (
    Block,
    Compaction,
    DefinedTool,
    MessagesRequest,
    ServerTool,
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
from corral.core.requests import Chat, Tokenize

_DEFAULTS = ChatOptions(reasoning_effort="none")
"""In this API, reasoning is off unless the request or the model file asks for it."""

# Claude Code's first system block starts so. It differs between requests, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def translate(model: str, body: MessagesRequest) -> PreparedRequest:
    """Convert a request for a message."""
    output_format = body.output_config.format or body.output_format
    options = body.options_with_schema("output_config.format", output_format) | _chat_options(body)
    writer = MessageWriter(model, body, _warnings(body))
    return writer.prepare(inputs.chat(_conversation(body), options, _DEFAULTS), stream=body.stream)


def count(_: str, body: MessagesRequest) -> PreparedRequest:
    """Convert a request to count the tokens of a message's prompt."""
    chat = Chat(
        inputs.conversation(_conversation(body)),
        ChatOptions.from_keywords(_chat_options(body)),
        fallback=_DEFAULTS,
    )
    return PreparedRequest(Tokenize(chat), lambda events: {"input_tokens": len(collect_tokens(events))})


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

    Each tool result is a message of its own.
    """
    compacted = (at for at, turn in enumerate(turns) if any(map(_is_summary, turn.content)))
    turns = turns[max(compacted, default=0) :]
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    visible = (turn for index, turn in enumerate(turns) if turn.clear_at == "never" or index >= last_user)
    for role, blocks in _merge_roles(visible):
        if role == "assistant":
            yield _assistant_message(blocks)
            continue
        results = [_tool_message(block) for block in blocks if isinstance(block, ToolResult)]
        yield from results
        if (parts := content_parts(blocks)) or (role == "user" and not results):
            yield {"role": role, "content": parts}


def _is_summary(block: Block) -> bool:
    return isinstance(block, Compaction) and bool(block.content)


def _merge_roles(turns: Iterable[Turn]) -> list[tuple[str, list[Block]]]:
    """Join the blocks of consecutive messages of one role, as Anthropic's service does.

    Nothing joins a user's attachment. If that was refused, it must not be part of the newest message once more.
    """
    merged: list[tuple[str, list[Block]]] = []
    open_role = None
    for turn in turns:
        if turn.role != open_role:
            merged.append((turn.role, []))
        merged[-1][1].extend(turn.content)
        has_attachment = not all(isinstance(part, str) for part in content_parts(turn.content))
        open_role = None if turn.role == "user" and has_attachment else turn.role
    return merged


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
    """Return the chat options that the request sets. The others are left to the model file."""
    options, choice = body.reasoning_options, body.tool_choice
    if ChatOptions(**options).wants_reasoning:
        options["reasoning_effort"] = options["reasoning_effort"] or _effort(body)
    if tools := current_tools(body.tools, body.messages):
        options["tools"] = [_as_function(tool) for tool in tools if not _is_built_in(tool)]
    if "type" in choice.model_fields_set:
        options["tool_choice"] = {"any": "required", "tool": {"names": [choice.name]}}.get(
            choice.type, choice.type
        )
    if "disable_parallel_tool_use" in choice.model_fields_set:
        options["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return options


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
    removed = {
        change.tool.name: change.type == "tool_removal"
        for change in changes
        if not isinstance(change.tool, ServerTool)
    }
    known = [*(tool for tool in declared if str(tool.get("name")) not in defined), *defined.values()]
    return [tool for tool in known if not removed.get(str(tool.get("name")))]


def _as_function(tool: Json) -> Json:
    """Convert a tool's definition. Chat templates have no place for `input_examples`, so they join the description."""
    description, examples = tool.get("description") or "", tool.get("input_examples")
    if examples and isinstance(description, str):
        description = f"{description}\n\nExample inputs: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return tool | {"type": None, "description": description}


def _is_built_in(tool: Json) -> bool:
    return tool.get("type") not in (None, "custom", "function")


def _warnings(body: MessagesRequest) -> list[str]:
    tools = current_tools(body.tools, body.messages)
    warnings = built_in_tool_warnings([str(tool["type"]) for tool in tools if _is_built_in(tool)])
    if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in body.context_management.edits):
        warnings.append("The edits of context_management were not made: the model saw the whole history.")
    return warnings
