"""Gives a conversation's calls and results the regular form that templates count on."""

import json
from contextlib import suppress
from itertools import count
from typing import Any

from corral.chat.message_transforms import result_as_user
from corral.chat.tools.formats import ToolCallFormat
from corral.core.requests import Message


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
