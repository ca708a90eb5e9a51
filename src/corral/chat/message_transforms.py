"""Changes to a conversation, each for one thing that some templates refuse or leave out. None drops any text."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import count, groupby
from typing import Any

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


# MERGED: Gives a conversation's calls and results the regular form that templates count on.


def normalize_tool_history(messages: list[Message], form: ToolCallFormat) -> list[Message]:
    """Each call has an id of the format's kind and an object of arguments. Its result follows, in the calls' order."""
    turns: list[list[Message]] = []
    """Each message, with the results of its calls."""
    unanswered: list[tuple[str, Message, list[Message]]] = []
    numbers = count()
    for message in messages:
        if message["role"] != "tool":
            turns.append([message := dict(message)])
            if given := message.get("tool_calls"):
                message["tool_calls"] = [_call(call["function"], form, next(numbers)) for call in given]
                unanswered = [
                    (old["id"], new, turns[-1]) for old, new in zip(given, message["tool_calls"], strict=True)
                ]
            elif message["role"] == "assistant":
                unanswered = []
        elif unanswered:
            place = next(
                (at for at, (old, _, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0
            )
            _, call, turn = unanswered.pop(place)
            turn.append(message | {"tool_call_id": call["id"], "name": call["function"]["name"]})
        else:
            turns.append([result_as_user(message)])
    return [message for turn in turns for message in _in_order(*turn)]


def _in_order(message: Message, *results: Message) -> list[Message]:
    places = {call["id"]: place for place, call in enumerate(message.get("tool_calls", ()))}
    return [message, *sorted(results, key=lambda result: places[result["tool_call_id"]])]


def _call(function: dict[str, str], form: ToolCallFormat, number: int) -> Message:
    name = function["name"]
    return {
        "id": form.history_id.format(name=name, number=number),
        "type": "function",
        "function": {"name": name, "arguments": _arguments(function["arguments"])},
    }


def _arguments(text: str) -> dict[str, Any]:
    """A call that was cut short is still shown, so that the model can see what went wrong."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            json.dumps(arguments, ensure_ascii=False).encode()  # An escape may spell half a surrogate pair.
            return arguments
    return {"invalid_arguments": text}
