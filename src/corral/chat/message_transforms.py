"""Rewrites of a chat's messages, each for one thing that some templates refuse or leave out.

No transform drops any text or changes its input. `normalize_tool_history` applies to every chat, and `template_caps`
picks the others that a template needs.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import count, groupby, takewhile
from typing import Any

from corral.chat.tools.formats import ToolCallFormat
from corral.core.errors import InvalidRequestError
from corral.core.requests import Message

MessageTransform = Callable[[list[Message]], list[Message]]

_RESULT_OPENING = "<tool_response>"


def normalize_tool_history(messages: list[Message], tool_format: ToolCallFormat) -> list[Message]:
    """Give tool calls and their results the regular form that templates count on.

    Each call gets an id in the format's style, and its arguments as an object. Results follow their calls, in the
    calls' order. A result with an unknown id answers the first open call, or becomes a user message if none is open.
    """
    # Each group is one message, followed by the results of its calls.
    groups: list[list[Message]] = []
    # For each call that has no result yet: the client's id for it, the normalized call, and its group.
    open_calls: list[tuple[str, Message, list[Message]]] = []
    call_numbers = count()
    for message in messages:
        if message["role"] != "tool":
            group = [dict(message)]
            groups.append(group)
            if given := message.get("tool_calls"):
                calls = [_normalize_call(call["function"], tool_format, next(call_numbers)) for call in given]
                group[0]["tool_calls"] = calls
                open_calls = [(old["id"], new, group) for old, new in zip(given, calls, strict=True)]
            elif message["role"] == "assistant":
                open_calls = []
        elif open_calls:
            ids, wanted = [client_id for client_id, _, _ in open_calls], message.get("tool_call_id")
            _, call, group = open_calls.pop(ids.index(wanted) if wanted in ids else 0)
            group.append(message | {"tool_call_id": call["id"], "name": call["function"]["name"]})
        else:
            groups.append([{"role": "user", "content": _result_as_text(message)}])
    return [message for group in groups for message in _sort_results(*group)]


def tool_calls_as_text(tool_format: ToolCallFormat, messages: list[Message]) -> list[Message]:
    """Write tool calls into the assistant's content, and turn each run of tool results into one user message."""
    output = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            output.append({"role": "user", "content": "\n".join(map(_result_as_text, run))})
            continue
        for message in map(dict, run):
            functions = [call["function"] for call in message.pop("tool_calls", ())]
            if calls := [(function["name"], function["arguments"]) for function in functions]:
                message["content"] = "\n".join(filter(None, [message["content"], tool_format.write(calls)]))
            output.append(message)
    return output


def merge_system_messages(messages: list[Message]) -> list[Message]:
    """Merge each run of system messages into one."""
    return _merge_adjacent(messages, lambda last, message: last["role"] == message["role"] == "system")


def late_system_as_user(messages: list[Message]) -> list[Message]:
    """Turn each system message after the first message into a user message.

    It stays in place, since moving it to the top would change the start of the prompt and miss the prefix cache.
    """
    return messages[:1] + system_as_user(messages[1:])


def system_as_user(messages: list[Message]) -> list[Message]:
    """Turn every system message into a user message."""
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def system_as_user_after_result(messages: list[Message]) -> list[Message]:
    """Turn system messages into user messages if a tool result is last, and so no user's message can carry them."""
    return system_as_user(messages) if messages[-1]["role"] == "tool" else messages


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each tool call an assistant message of its own, followed by its result."""
    results = {message["tool_call_id"]: message for message in messages if message["role"] == "tool"}
    output = []
    for message in messages:
        if message["role"] != "tool" and "tool_calls" not in message:
            output.append(message)
        for index, call in enumerate(message.get("tool_calls", ())):
            base = message if index == 0 else {"role": "assistant", "content": ""}
            output.append(base | {"tool_calls": [call]})
            if call["id"] in results:
                output.append(results[call["id"]])
    return output


def call_content_as_reasoning(messages: list[Message]) -> list[Message]:
    """Move the text beside tool calls into the message's reasoning.

    Only messages after the last user message change, since templates drop the reasoning before it.
    """
    output = list(messages)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            break
        if _has_content_and_calls(message):
            reasoning = _join_paragraphs(message.get("reasoning_content", ""), message["content"])
            output[index] = message | {"content": "", "reasoning_content": reasoning}
    return output


def call_content_as_message(messages: list[Message]) -> list[Message]:
    """Move the text beside tool calls into an assistant message before them."""
    output = []
    for message in messages:
        if _has_content_and_calls(message):
            output += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            output.append(message)
    return output


def call_content_into_result(messages: list[Message]) -> list[Message]:
    """Move the text beside tool calls to the start of the next message, which is usually their first result."""
    output = list(messages)
    for index, message in enumerate(messages[:-1]):
        if _has_content_and_calls(message):
            following = output[index + 1]
            content = _join_paragraphs(message["content"], following["content"])
            output[index] = output[index] | {"content": ""}
            output[index + 1] = following | {"content": content}
    return output


def merge_user_into_result(messages: list[Message]) -> list[Message]:
    """Append a user message that directly follows a tool result to that result."""
    return _merge_adjacent(
        messages, lambda last, message: (last["role"], message["role"]) == ("tool", "user")
    )


def alternate_roles(messages: list[Message]) -> list[Message]:
    """Merge neighbors that have the same role, except tool results and a message that follows tool calls."""
    return _merge_adjacent(
        messages, lambda last, message: last["role"] == message["role"] != "tool" and "tool_calls" not in last
    )


def start_with_user(messages: list[Message]) -> list[Message]:
    """Insert an empty user message if the assistant would speak first."""
    first = next((message for message in messages if message["role"] != "system"), None)
    return _insert_empty_user(messages) if first and first["role"] == "assistant" else messages


def add_missing_user(messages: list[Message]) -> list[Message]:
    """Insert an empty user message if there is none, other than tool results that are written as one."""
    has_user = any(
        message["role"] == "user" and not message["content"].startswith(_RESULT_OPENING)
        for message in messages
    )
    return messages if has_user else _insert_empty_user(messages)


def add_empty_reasoning(messages: list[Message]) -> list[Message]:
    """Give an empty `reasoning_content` to each assistant message that has none."""
    return [
        {"reasoning_content": ""} | message if message["role"] == "assistant" else message
        for message in messages
    ]


def arguments_as_json_text(messages: list[Message]) -> list[Message]:
    """Give each tool call's arguments as a JSON string instead of an object."""

    def serialize(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        message | {"tool_calls": [*map(serialize, message["tool_calls"])]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def null_content_beside_calls(messages: list[Message]) -> list[Message]:
    """Replace the empty content of a message that has tool calls by None."""
    return [
        message | {"content": message["content"] or None} if "tool_calls" in message else message
        for message in messages
    ]


def content_as_parts(messages: list[Message]) -> list[Message]:
    """Give each message's content as a list of one text part."""
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def content_as_translation(messages: list[Message], variables: dict[str, Any]) -> list[Message]:
    """Give each user message as one part that also has the request's languages, as TranslateGemma expects."""
    languages = {name: variables.get(name) for name in ("source_lang_code", "target_lang_code")}
    if not all(languages.values()):
        raise InvalidRequestError(
            f"This model translates. Give {' and '.join(languages)} in chat_template_kwargs."
        )
    return [
        message | {"content": [{"type": "text", "text": message["content"]} | languages]}
        if message["role"] == "user"
        else message
        for message in messages
    ]


def reasoning_as_part(messages: list[Message]) -> list[Message]:
    """Give the content of a reply that has reasoning as two parts: its thinking and its text."""

    def parts(message: Message) -> list[Message]:
        return [
            {"type": "thinking", "thinking": message["reasoning_content"]},
            {"type": "text", "text": message["content"] or ""},
        ]

    return [
        message | {"content": parts(message)}
        if message["role"] == "assistant" and message.get("reasoning_content")
        else message
        for message in messages
    ]


def _insert_empty_user(messages: list[Message]) -> list[Message]:
    """Insert an empty user message after the opening system messages."""
    system = [*takewhile(lambda message: message["role"] == "system", messages)]
    return [*system, {"role": "user", "content": ""}, *messages[len(system) :]]


def _merge_adjacent(
    messages: list[Message], should_merge: Callable[[Message, Message], bool]
) -> list[Message]:
    """Merge each message into the one before it where `should_merge(last, message)`. The earlier role stays."""
    output: list[Message] = []
    for message in messages:
        if output and should_merge(output[-1], message):
            last = output[-1]
            merged = last | message | {"role": last["role"]}
            for key in ("content", "reasoning_content"):
                if text := _join_paragraphs(last.get(key, ""), message.get(key, "")):
                    merged[key] = text
            output[-1] = merged
        else:
            output.append(message)
    return output


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _has_content_and_calls(message: Message) -> bool:
    return bool(message["content"] and "tool_calls" in message)


def _result_as_text(result: Message) -> str:
    return f"{_RESULT_OPENING}\n{result['content']}\n</tool_response>"


def _sort_results(message: Message, *results: Message) -> list[Message]:
    """Return the message, followed by its tool results in the order of its calls."""
    order = {call["id"]: index for index, call in enumerate(message.get("tool_calls", ()))}
    return [message, *sorted(results, key=lambda result: order[result["tool_call_id"]])]


def _normalize_call(function: dict[str, str], tool_format: ToolCallFormat, number: int) -> Message:
    name = function["name"]
    return {
        "id": tool_format.call_id_template.format(name=name, number=number),
        "type": "function",
        "function": {"name": name, "arguments": _parse_arguments(function["arguments"])},
    }


def _parse_arguments(text: str) -> dict[str, Any]:
    """Parse a call's JSON arguments.

    Invalid ones, such as those of a call that was cut short, are kept as text, so the model can see what went wrong.
    """
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # An escape may spell half a surrogate pair.
            return arguments
    return {"invalid_arguments": text}
