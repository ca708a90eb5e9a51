"""Finds out what a chat template can render by probing it with small chats, and adapts real chats to that.

Every text in a probe is unique, so the output shows whether the template lost, repeated or moved any.
"""

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from corral.chat import message_transforms as transforms
from corral.chat.message_transforms import MessageTransform
from corral.chat.reasoning import ReasoningFormat, ReplyMarkup, derive_reasoning_format, find_reasoning_format
from corral.chat.reasoning_controls import ReasoningControls
from corral.chat.template import ChatTemplate
from corral.chat.tools import formats
from corral.chat.tools.prompt import describe_tools, inline_schemas, rename_arguments
from corral.core.errors import InvalidRequestError
from corral.core.requests import Message


@dataclass(frozen=True)
class _ProbeMessage:
    """The outline of one message in a probe. `_probe_messages` fills in its texts."""

    role: str
    num_calls: int = 0
    has_content: bool = True
    has_reasoning: bool = False


_SYSTEM = _ProbeMessage("system")
_USER = _ProbeMessage("user")
_ASSISTANT = _ProbeMessage("assistant")
_REASONED_ANSWER = _ProbeMessage("assistant", has_reasoning=True)
_CALL = _ProbeMessage("assistant", num_calls=1, has_content=False)
_TWO_CALLS = _ProbeMessage("assistant", num_calls=2, has_content=False)
_CALL_WITH_TEXT = _ProbeMessage("assistant", num_calls=1, has_reasoning=True)
_RESULT = _ProbeMessage("tool")

# A template that needs one of these transforms fails every other probe without it, so they are settled first.
_FIELD_PROBES: list[tuple[list[_ProbeMessage], MessageTransform]] = [
    ([_USER], transforms.content_as_parts),
    ([_USER, _ASSISTANT, _USER], transforms.add_empty_reasoning),
]
# Each entry is a probe, and the transforms to try if the template loses any of it. Those that are chosen apply to real
# chats in this order.
_PROBES: list[tuple[list[_ProbeMessage], list[MessageTransform]]] = [
    ([_SYSTEM, _SYSTEM, _USER], [transforms.merge_system_messages]),
    ([_USER, _ASSISTANT, _SYSTEM, _USER], [transforms.late_system_as_user]),
    ([_SYSTEM, _USER], [transforms.system_as_user]),
    ([_SYSTEM, _USER, _CALL, _RESULT], [transforms.system_as_user_after_result]),
    ([_USER, _TWO_CALLS, _RESULT, _RESULT], [transforms.split_parallel_calls]),
    ([_USER, _CALL_WITH_TEXT, _RESULT], [transforms.call_content_as_reasoning]),
    (
        [_USER, _CALL_WITH_TEXT, _RESULT, _ASSISTANT, _USER],
        [transforms.call_content_as_message, transforms.call_content_into_result],
    ),
    ([_USER, _CALL, _RESULT, _USER], [transforms.merge_user_into_result]),
    ([_USER, _USER, _ASSISTANT, _ASSISTANT, _USER], [transforms.alternate_roles]),
    ([_ASSISTANT, _USER], [transforms.start_with_user]),
]
_PROBES_WITHOUT_USER = [[_SYSTEM], [_CALL, _RESULT]]
# These are the forms in which a template may expect a message that has tool calls.
_CALL_ENCODINGS: list[list[MessageTransform]] = [
    [],
    [transforms.null_content_beside_calls],
    [transforms.arguments_as_json_text],
    [transforms.arguments_as_json_text, transforms.null_content_beside_calls],
]

_PROBE_TEXT = re.compile(r"text\d+[a-z]")
_REASONING = "probe_reasoning"
# A template may take an argument with one of these names for a part of the schema around it.
_SCHEMA_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "title")
_TOOL_NAME, _TOOL_DESCRIPTION, _SCHEMA_DEFINITION = "probe_tool", "probe_description", "probe_definition"
_ARGUMENT_KEY, _ARGUMENT_VALUE = "probe_key", "probe_value"


class TemplateCaps:
    """A chat template's capabilities: its tool-call format, its reasoning format, and the transforms that it needs.

    `format_name` overrides the tool-call format that is detected. Unless the template itself writes the format in use,
    tools are described in the system message, and earlier calls are given as text.
    """

    def __init__(self, template: ChatTemplate, format_name: str | None = None) -> None:
        self._template = template
        self._final_transforms: list[MessageTransform] = []
        """The transforms that change the types of a message's fields, and so must come after all others."""
        self._takes_functions = False
        """Whether the template cannot render without `functions`, which is the tools as JSON text."""
        if "functions" in template.source and not self._preserves([_USER], []):
            self._takes_functions = True
        for probe, transform in _FIELD_PROBES:
            if not self._preserves(probe, []) and self._preserves(probe, [transform]):
                self._final_transforms.append(transform)

        detected_name, call_encoding = self._detect_tool_format()
        self.format_name = format_name or detected_name
        self.tool_format = formats.get_format(self.format_name)
        is_native = self.format_name == detected_name != "generic"
        if is_native:
            self._final_transforms = call_encoding + self._final_transforms
        with_tool = self._render_probe(_probe_messages([_USER]))
        self._renders_tools = is_native and _TOOL_DESCRIPTION in with_tool
        self._renders_whole_schemas = _SCHEMA_DEFINITION in with_tool
        self._hidden_arguments = self._find_hidden_arguments()
        self._transforms = self._choose_transforms(
            [] if is_native else [partial(transforms.tool_calls_as_text, self.tool_format)]
        )

        self.tags = (*re.findall(r"</?\w[\w:]*>", template.source), "</tool_response>", "<tool_call>")
        """The XML-like tags that a prompt may hold, which a tool result must not be able to write."""
        if self._takes_reasoning_only_as_part():
            self._final_transforms.append(transforms.reasoning_as_part)
        self.reasoning_format = self._detect_reasoning_format()
        self.reasoning_controls = ReasoningControls(
            partial(self._render, _probe_messages([_USER]), self._transforms), self.reasoning_format
        )

    def render(self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """Render a chat through the transforms. Tools go in the system message if the template cannot list them."""
        if tools and self._renders_tools:
            listed = tools if self._renders_whole_schemas else [*map(inline_schemas, tools)]
            # Many templates trip over a schema that their authors did not foresee.
            with suppress(InvalidRequestError):
                return self._render_with_tools(messages, listed, variables)
        if tools:
            messages = self._add_tool_descriptions(messages, tools)
        return self._render(messages, self._transforms, variables)

    def _render_with_tools(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """Have the template list the tools. An argument that it would hide has a suffix while it does."""
        suffix = secrets.token_hex(16)
        if new_names := {name: name + suffix for name in self._hidden_arguments}:
            tools = [rename_arguments(tool, new_names) for tool in tools]
        return self._render(messages, self._transforms, variables | {"tools": tools}).replace(suffix, "")

    def _render(
        self, messages: list[Message], applied: Sequence[MessageTransform], variables: dict[str, Any]
    ) -> str:
        for transform in (*applied, *self._final_transforms):
            messages = transform(messages)
        if "source_lang_code" in self._template.source:
            messages = transforms.content_as_translation(messages, variables)
        if self._takes_functions:
            functions = [tool["function"] for tool in variables.get("tools", ())]
            text = json.dumps(functions, ensure_ascii=False, indent=4) if functions else ""
            variables = {"functions": text} | variables
        return self._template.render([*map(_add_reasoning_aliases, messages)], variables)

    def _add_tool_descriptions(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Append a description of the tools to the opening system message, or put one first."""
        start = 1 if messages[0]["role"] == "system" else 0
        description = {"role": "system", "content": describe_tools(tools, self.tool_format)}
        return transforms.merge_system_messages([*messages[:start], description]) + messages[start:]

    def _render_probe(
        self, messages: list[Message], applied: Sequence[MessageTransform] = (), **variables: Any
    ) -> str:
        """Render messages, by default with the probe tool. The result is empty if the template refuses them."""
        tool = _probe_tool({_ARGUMENT_KEY: {"type": "string", "description": "a"}})
        defaults = {"tools": [tool], "enable_thinking": True}
        try:
            return self._render(messages, applied, defaults | variables)
        except InvalidRequestError:
            return ""

    def _preserves(self, probe: list[_ProbeMessage], applied: Sequence[MessageTransform]) -> bool:
        """Whether the template renders each text of a probe exactly once, and in its place.

        In a probe with a system message, all texts must keep their order. Otherwise, the last one must stay last.
        """
        messages = _probe_messages(probe)
        found = _PROBE_TEXT.findall(self._render_probe(messages, applied))
        expected = _PROBE_TEXT.findall(json.dumps(messages))
        in_place = found == expected if _SYSTEM in probe else found[-1:] == expected[-1:]
        return sorted(found) == sorted(expected) and in_place

    def _detect_tool_format(self) -> tuple[str, list[MessageTransform]]:
        """Return the name of the format in which the template writes a call, and the encoding that it expects."""
        messages = _probe_messages([_USER, _CALL, _RESULT])
        messages[1]["tool_calls"][0]["function"]["arguments"] = {_ARGUMENT_KEY: _ARGUMENT_VALUE}
        matches = [
            (len(text), name, encoding)
            for encoding in _CALL_ENCODINGS
            if (text := self._render_probe(messages, encoding))
            for name, tool_format in formats.FORMATS.items()
            if tool_format.occurs_in(text, name=_TOOL_NAME, key=_ARGUMENT_KEY, value=_ARGUMENT_VALUE)
        ]
        # The shortest output wins: in the wrong encoding, a call comes out with an empty turn or a "None" beside it.
        _, name, encoding = min(matches, key=lambda match: match[0], default=(0, "generic", []))
        return name, encoding

    def _find_hidden_arguments(self) -> list[str]:
        """Return the names for which the template leaves an argument out of a tool's description."""
        properties = {
            name: {"type": "string", "description": f"about_{name}"}
            for name in (_ARGUMENT_KEY, *_SCHEMA_KEYWORDS)
        }
        text = self._render_probe(_probe_messages([_USER]), tools=[_probe_tool(properties)])
        hidden = [name for name in properties if f"about_{name}" not in text]
        return [] if _ARGUMENT_KEY in hidden else hidden

    def _render_reply(self, reply: _ProbeMessage, applied: Sequence[MessageTransform] = ()) -> str:
        """Render a question and its finished reply, without tools."""
        messages = _probe_messages([_USER, reply])
        return self._render_probe(
            messages, [*self._transforms, *applied], tools=[], add_generation_prompt=False
        )

    def _takes_reasoning_only_as_part(self) -> bool:
        as_field, as_part = (
            self._render_reply(_REASONED_ANSWER, applied) for applied in ([], [transforms.reasoning_as_part])
        )
        # A template that does not know parts may print the list as Python does, with quotation marks.
        return _REASONING not in as_field and bool(re.search(f"{_REASONING}(?!['\"])", as_part))

    def _detect_reasoning_format(self) -> ReasoningFormat | None:
        """Return a known format whose tags the template has, or else the one in which it writes a reply."""
        prompt_end = self._render_probe(_probe_messages([_USER, _CALL_WITH_TEXT, _RESULT]))[-200:]
        if known := find_reasoning_format(self._template.source, prompt_end):
            return known
        reasoned = re.match(f"(.*){_REASONING}(.*)text1a", self._render_reply(_REASONED_ANSWER), re.DOTALL)
        if not reasoned:
            return None
        markup = ReplyMarkup(reasoned[1], reasoned[2], self._render_reply(_ASSISTANT).partition("text1a")[0])
        return derive_reasoning_format(self._render_probe(_probe_messages([_USER]), tools=[]), markup)

    def _choose_transforms(self, base: list[MessageTransform]) -> list[MessageTransform]:
        """Return `base`, followed by a transform for each probe that the template fails with `base` alone.

        The probes are tried from last to first, since the output of an earlier transform may need the later ones.
        """
        chosen: list[MessageTransform] = []
        for probe, candidates in reversed(_PROBES):
            if self._preserves(probe, base):
                continue
            for candidate in candidates:
                if self._preserves(probe, [*base, candidate, *chosen]):
                    chosen.insert(0, candidate)
                    break
        if not all(self._preserves(probe, base + chosen) for probe in _PROBES_WITHOUT_USER):
            chosen.insert(0, transforms.add_missing_user)
        return base + chosen


def _probe_tool(properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": properties,
        "required": [_ARGUMENT_KEY],
        "$defs": {_SCHEMA_DEFINITION: {}},
    }
    function = {"name": _TOOL_NAME, "description": _TOOL_DESCRIPTION, "parameters": parameters}
    return {"type": "function", "function": function}


def _probe_messages(probe: list[_ProbeMessage]) -> list[Message]:
    """Build a probe's messages. Message 3 has the content "text3a", and calls with "text3b" and "text3c"."""
    messages: list[Message] = []
    open_call_ids: list[str] = []
    for index, outline in enumerate(probe):
        message: Message = {"role": outline.role, "content": f"text{index}a" if outline.has_content else ""}
        if outline.role == "tool":
            message |= {"tool_call_id": open_call_ids.pop(0), "name": _TOOL_NAME}
        if outline.has_reasoning:
            message["reasoning_content"] = _REASONING
        for letter in "bc"[: outline.num_calls]:
            call_id = f"{index:08}{letter}"
            function = {"name": _TOOL_NAME, "arguments": {_ARGUMENT_KEY: f"text{index}{letter}"}}
            message.setdefault("tool_calls", []).append(
                {"id": call_id, "type": "function", "function": function}
            )
            open_call_ids.append(call_id)
        messages.append(message)
    return messages


def _add_reasoning_aliases(message: Message) -> Message:
    """Repeat a message's reasoning under the other keys that templates read it from."""
    reasoning = message.get("reasoning_content")
    return message | {"thinking": reasoning, "reasoning": reasoning} if reasoning else message
