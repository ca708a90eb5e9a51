"""Changes to a conversation, each for one thing that some templates refuse or leave out. None drops any text."""

import json
from collections.abc import Callable
from itertools import groupby

from corral.chat.tools.formats import ToolCallFormat
from corral.core.requests import Message

MessageTransform = Callable[[list[Message]], list[Message]]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _fold(messages: list[Message], belongs: Callable[[Message, Message], bool]) -> list[Message]:
    """Join each message to the one before it, where it belongs there."""
    folded: list[Message] = []
    for message in messages:
        if folded and belongs(folded[-1], message):
            last = folded[-1]
            texts = {
                key: _joined(last.get(key, ""), message.get(key, ""))
                for key in ("content", "reasoning_content")
            }
            folded[-1] = (
                last | message | {"role": last["role"]} | {key: text for key, text in texts.items() if text}
            )
        else:
            folded.append(message)
    return folded


def result_as_user(message: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def calls_as_text(form: ToolCallFormat, messages: list[Message]) -> list[Message]:
    written = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            written.append(
                {"role": "user", "content": "\n".join(result_as_user(one)["content"] for one in run)}
            )
            continue
        for message in map(dict, run):
            functions = [call["function"] for call in message.pop("tool_calls", ())]
            if calls := [(function["name"], function["arguments"]) for function in functions]:
                message["content"] = "\n".join(filter(None, [message["content"], form.write(calls)]))
            written.append(message)
    return written


def one_system_turn(messages: list[Message]) -> list[Message]:
    return _fold(messages, lambda last, message: last["role"] == message["role"] == "system")


def late_system_as_user(messages: list[Message]) -> list[Message]:
    """In its place: moving it to the top would change the start of the prompt, and so miss the cache."""
    return messages[:1] + system_as_user(messages[1:])


def system_as_user(messages: list[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in messages]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    results = {message["tool_call_id"]: message for message in messages if message["role"] == "tool"}
    turns = []
    for message in messages:
        if message["role"] != "tool" and "tool_calls" not in message:
            turns.append(message)
        for index, call in enumerate(message.get("tool_calls", ())):
            turns.append(
                ({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}
            )
            turns += filter(None, [results.get(call["id"])])
    return turns


def remarks_as_reasoning(messages: list[Message]) -> list[Message]:
    """Only since the last user message, since templates drop the reasoning before that."""
    turns = list(messages)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            break
        if _has_remark(message):
            thought = _joined(message.get("reasoning_content", ""), message["content"])
            turns[index] = message | {"content": "", "reasoning_content": thought}
    return turns


def remarks_as_turns(messages: list[Message]) -> list[Message]:
    turns = []
    for message in messages:
        if _has_remark(message):
            turns += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            turns.append(message)
    return turns


def remarks_in_results(messages: list[Message]) -> list[Message]:
    turns = list(messages)
    for index, message in enumerate(messages[:-1]):
        if _has_remark(message):
            following = turns[index + 1]
            turns[index] = turns[index] | {"content": ""}
            turns[index + 1] = following | {"content": _joined(message["content"], following["content"])}
    return turns


def _has_remark(message: Message) -> bool:
    """Text beside its calls."""
    return bool(message["content"] and "tool_calls" in message)


def user_text_in_result(messages: list[Message]) -> list[Message]:
    return _fold(messages, lambda last, message: (last["role"], message["role"]) == ("tool", "user"))


def alternate(messages: list[Message]) -> list[Message]:
    return _fold(
        messages, lambda last, message: last["role"] == message["role"] != "tool" and "tool_calls" not in last
    )


def user_first(messages: list[Message]) -> list[Message]:
    start = int(messages[0]["role"] == "system")
    if start < len(messages) and messages[start]["role"] == "assistant":
        return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]
    return messages


def empty_reasoning(messages: list[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | one if one["role"] == "assistant" else one for one in messages]


def arguments_as_text(messages: list[Message]) -> list[Message]:
    def written(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        one | {"tool_calls": [*map(written, one["tool_calls"])]} if "tool_calls" in one else one
        for one in messages
    ]


def null_beside_calls(messages: list[Message]) -> list[Message]:
    return [one | {"content": one["content"] or None} if "tool_calls" in one else one for one in messages]


def content_as_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
