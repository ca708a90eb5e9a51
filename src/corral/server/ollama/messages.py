"""Ollama's messages and tools, in the form that the other dialects share."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.config.base import ConfigModel


class Function(ConfigModel):
    name: str
    arguments: dict[str, Any] | str = Field(default_factory=dict)


class ToolCall(ConfigModel):
    id: str = ""
    function: Function


class Turn(ConfigModel):
    role: str
    content: str = ""
    thinking: str = ""
    images: tuple[str, ...] = ()
    """In base64."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""


def messages(turns: Sequence[Turn]) -> list[Json]:
    """A result that names no call's id answers the first open call of the tool that it names."""
    ids = {turn.tool_call_id for turn in turns if turn.tool_call_id}
    return [
        {
            "role": turn.role.lower(),
            "content": [*map(image_part, turn.images), turn.content],
            "reasoning_content": turn.thinking,
            "tool_calls": [
                {"id": call.id if call.id in ids else call.function.name, "function": dict(call.function)}
                for call in turn.tool_calls
            ],
            "tool_call_id": turn.tool_call_id or turn.tool_name or None,
        }
        for turn in turns
    ]


def tool(given: Json) -> Json:
    """Ollama's Python client writes a union as `"integer, string"`, which no schema allows."""
    match given:
        case {"function": {"parameters": {"properties": dict(properties)} as parameters} as function}:
            mended = {name: _with_listed_types(schema) for name, schema in properties.items()}
            return given | {"function": {**function, "parameters": {**parameters, "properties": mended}}}
    return given


def _with_listed_types(schema: object) -> object:
    if isinstance(schema, dict) and isinstance(types := schema.get("type"), str) and "," in types:
        return schema | {"type": sorted(name.strip() for name in types.split(","))}
    return schema
