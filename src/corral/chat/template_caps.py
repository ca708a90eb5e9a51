"""Learns what a template can render by trying small conversations on it, and fits real ones to that."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from corral.chat import message_transforms
from corral.chat.message_transforms import MessageTransform
from corral.chat.reasoning import find_reasoning_format
from corral.chat.template import ChatTemplate
from corral.chat.tools import formats
from corral.chat.tools.prompt import listing, spelled_out
from corral.core.errors import InvalidRequestError
from corral.core.requests import Message

_NAME, _KEY, _VALUE, _DESCRIPTION = "probe_tool", "probe_key", "probe_value", "probe_description"
_DEFINED = "probe_definition"
_PARAMETERS = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "a"}},
    "required": [_KEY],
    "$defs": {_DEFINED: {}},
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS},
}
_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}

# Each line is a conversation, and the mends to try if the template loses any of it. They apply in this order.
# Besides the roles' initials: c is a call, p two in parallel, and r a call with a remark and reasoning.
_TRIALS: list[tuple[str, list[MessageTransform]]] = [
    ("ssu", [message_transforms.one_system_turn]),
    ("uasu", [message_transforms.late_system_as_user]),
    ("su", [message_transforms.system_as_user]),
    ("uptt", [message_transforms.one_call_a_turn]),
    ("urt", [message_transforms.remarks_as_reasoning]),
    ("urtau", [message_transforms.remarks_as_turns, message_transforms.remarks_in_results]),
    ("uctu", [message_transforms.user_text_in_result]),
    ("uuaau", [message_transforms.alternate]),
    ("au", [message_transforms.user_first]),
    ("uau", [message_transforms.empty_reasoning]),
]
_CALL_SPELLINGS: list[list[MessageTransform]] = [
    [],
    [message_transforms.null_beside_calls],
    [message_transforms.arguments_as_text],
    [message_transforms.arguments_as_text, message_transforms.null_beside_calls],
]


class TemplateCaps:
    def __init__(self, template: ChatTemplate, format_name: str | None = None) -> None:
        """`format_name` overrides what the template shows."""
        self._template = template
        self._spelling: list[MessageTransform] = []
        """The last mends, after which a message no longer has its usual form."""
        if not self._keeps("u", []) and self._keeps("u", [message_transforms.content_as_parts]):
            self._spelling.append(message_transforms.content_as_parts)
        shown, spelling = self._shown_format()
        self.format_name = format_name or shown
        self.form = formats.named(self.format_name)
        native = self.format_name == shown != "generic"
        self._spelling[:0] = spelling if native else []
        listed = self._try(_conversation("u"))
        self._lists_tools, self._lists_schemas = native and _DESCRIPTION in listed, _DEFINED in listed
        self.tags = (*re.findall(r"</?\w[\w:]*>", template.source), "</tool_response>", "<tool_call>")
        self._mends: list[MessageTransform] = (
            [] if native else [partial(message_transforms.calls_as_text, self.form)]
        )
        self._choose_mends()
        self.thinking = find_reasoning_format(self._try(_conversation("urt"))[-200:], template.source)
        self.knows_efforts = "reasoning_effort" in template.source

    def render(self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if tools and self._lists_tools:
            listed = tools if self._lists_schemas else [*map(spelled_out, tools)]
            # Many templates trip over a schema that their authors did not foresee.
            with suppress(InvalidRequestError):
                return self._render(messages, self._mends, variables | {"tools": listed})
        messages = self._with_listing(messages, tools) if tools else messages
        return self._render(messages, self._mends, variables)

    def _render(
        self, messages: list[Message], chosen: Sequence[MessageTransform], variables: dict[str, Any]
    ) -> str:
        for mend in (*chosen, *self._spelling):
            messages = mend(messages)
        return self._template.render([*map(_reasoning_under_every_name, messages)], variables)

    def _with_listing(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        start = int(messages[0]["role"] == "system")
        listed = {"role": "system", "content": listing(tools, self.form)}
        return message_transforms.one_system_turn([*messages[:start], listed]) + messages[start:]

    def _try(self, messages: list[Message], chosen: Sequence[MessageTransform] = ()) -> str:
        try:
            return self._render(messages, chosen, {"tools": [_TOOL], "enable_thinking": True})
        except InvalidRequestError:
            return ""

    def _keeps(self, roles: str, chosen: Sequence[MessageTransform]) -> bool:
        """Whether every text of such a conversation is rendered, once and in its place."""
        messages = _conversation(roles)
        found = re.findall(r"text\d+[a-z]", self._try(messages, chosen))
        expected = re.findall(r"text\d+[a-z]", json.dumps(messages))
        in_place = found == expected if "s" in roles else found[-1:] == expected[-1:]
        return sorted(found) == sorted(expected) and in_place

    def _shown_format(self) -> tuple[str, list[MessageTransform]]:
        """The format in which the template writes a call, and how it wants that call to be given."""
        messages = _conversation("uct")
        messages[1]["tool_calls"][0]["function"]["arguments"] = {_KEY: _VALUE}
        offers = [
            (len(text), name, spelling)
            for spelling in _CALL_SPELLINGS
            if (text := self._try(messages, spelling))
            for name, form in formats.FORMATS.items()
            if form.is_in(text, _NAME, _KEY, _VALUE)
        ]
        # Given in the wrong way, a call comes out with an empty turn or a "None" beside it.
        _, name, spelling = min(offers, key=lambda offer: offer[0], default=(0, "generic", []))
        return name, spelling

    def _choose_mends(self) -> None:
        """From the last on, since what an earlier mend makes may need the later ones."""
        base, first = self._mends, len(self._mends)
        for roles, candidates in reversed(_TRIALS):
            if not self._keeps(roles, base):
                options = ([*self._mends[:first], mend, *self._mends[first:]] for mend in candidates)
                self._mends = next((option for option in options if self._keeps(roles, option)), self._mends)


def _conversation(roles: str) -> list[Message]:
    messages: list[Message] = []
    ids: list[str] = []
    for place, letter in enumerate(roles):
        message: Message = {
            "role": _ROLES.get(letter, "assistant"),
            "content": "" if letter in "cp" else f"text{place}a",
        }
        if letter == "t":
            message |= {"tool_call_id": ids.pop(0), "name": _NAME}
        if letter == "r":
            message["reasoning_content"] = "Thought."
        for mark in {"c": "b", "r": "b", "p": "bc"}.get(letter, ""):
            ids.append(f"{place:08}{mark}")
            function = {"name": _NAME, "arguments": {_KEY: f"text{place}{mark}"}}
            message.setdefault("tool_calls", []).append(
                {"id": ids[-1], "type": "function", "function": function}
            )
        messages.append(message)
    return messages


def _reasoning_under_every_name(message: Message) -> Message:
    thought = message.get("reasoning_content")
    return message | {"thinking": thought, "reasoning": thought} if thought else message
