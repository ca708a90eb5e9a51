"""The Responses API's kinds of tool, as the plain functions that a model knows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.stream import left_out
from corral.core.errors import InvalidRequestError

FREE_TEXT = "input"
"""The one argument of the function that stands for a custom tool."""


def flat_name(name: object, namespace: object = None) -> str:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else str(name)


@dataclass(frozen=True)
class ToolOrigin:
    """How the client knows a function."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ToolSet:
    def __init__(self, tools: Iterable[Json]) -> None:
        self.functions: list[Json] = []
        self.origins: dict[str, ToolOrigin] = {}
        self.warnings: list[str] = []
        built_in = []
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                    for position, member in enumerate(members):  # The description is said once.
                        self._add(member, namespace, None if position else tool.get("description"))
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    built_in.append(kind)
                case _:
                    self._add(tool)
        self.warnings += left_out(built_in)

    def _add(self, tool: Any, namespace: str | None = None, preface: object = None) -> None:
        match tool:
            case {"type": "function", "name": str(name)}:
                parameters = tool.get("parameters")
            case {"type": "custom", "name": str(name)}:
                parameters = self._free_text(name, tool.get("format"))
            case _:
                raise InvalidRequestError(
                    "tools: each needs a type and, beside it, a name; a namespace also its tools."
                )
        flat = flat_name(name, namespace)
        description = "\n\n".join(str(text) for text in (preface, tool.get("description")) if text)
        self.functions.append({"name": flat, "description": description, "parameters": parameters})
        self.origins[flat] = ToolOrigin(name, namespace, tool["type"] == "custom")

    def _free_text(self, name: str, form: object) -> Json:
        description = "The tool's whole input, as plain text."
        match form:
            case {"syntax": syntax, "definition": definition}:
                description += f" It must match this {syntax} grammar:\n{definition}"
                self.warnings.append(f"The grammar of {name!r} was shown to the model, but not enforced.")
        return {
            "type": "object",
            "properties": {FREE_TEXT: {"type": "string", "description": description}},
            "required": [FREE_TEXT],
            "additionalProperties": False,
        }


def tool_choice(given: str | Json) -> str | Json:
    match given:
        case str():
            return given
        case {"type": "allowed_tools", "tools": [*tools]}:
            return {"names": [*map(_chosen, tools)], "required": given.get("mode") == "required"}
    return {"names": [_chosen(given)]}


def _chosen(tool: Any) -> str:
    match tool:
        case {"type": "function" | "custom", "name": str(name)}:
            return flat_name(name, tool.get("namespace"))
    raise InvalidRequestError(
        "tool_choice can name only function and custom tools, each by its type and name."
    )
