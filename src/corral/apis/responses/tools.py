"""Maps the Responses API's namespaces and custom tools to the plain functions that a model knows, and back."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.stream import built_in_tool_warnings
from corral.config.chat import flat_tool
from corral.core.errors import InvalidRequestError

CUSTOM_TOOL_ARGUMENT = "input"
"""The one argument of the function that stands for a custom tool."""

_STRING_START = re.compile(r':\s*"')
# The match stops before the closing quote, an unfinished escape, or the first half of a surrogate pair.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+')


@dataclass(frozen=True)
class ToolOrigin:
    """The client's view of a function that the model is offered: its name, its namespace and its kind."""

    name: str
    namespace: str | None = None
    custom: bool = False


class ToolSet:
    """A request's tools as plain functions. Built-in tools are left out, with a warning."""

    def __init__(self, tools: Iterable[Json], added: Iterable[Json] = ()) -> None:
        """`added` are the tools that the history brings. One that is declared too is offered once."""
        self.functions: list[Json] = []
        self.origins: dict[str, ToolOrigin] = {}
        """The origin of each function, by the name that the model sees."""
        self.warnings: list[str] = []
        built_in = self._add_all(tools)
        num_declared, declared = len(self.functions), set(self.origins)
        built_in += self._add_all(added)
        later = {function["name"]: function for function in self.functions[num_declared:]}
        self.functions[num_declared:] = [function for name, function in later.items() if name not in declared]
        self.warnings += built_in_tool_warnings(built_in)

    def _add_all(self, tools: Iterable[Json]) -> list[str]:
        """Add the functions, and return the types of the built-in tools."""
        built_in = []
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                    for position, member in enumerate(members):  # Only the first gets the description.
                        self._add(member, namespace, None if position else tool.get("description"))
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    built_in.append(kind)
                case _:
                    self._add(tool)
        return built_in

    def _add(self, tool: Any, namespace: str | None = None, preface: object = None) -> None:
        tool = {"type": "function"} | flat_tool(tool) if isinstance(tool, dict) else tool
        match tool:
            case {"type": "function", "name": str(name)}:
                parameters = tool["parameters"]
            case {"type": "custom", "name": str(name)}:
                parameters = self._custom_tool_schema(name, tool.get("format"))
            case _:
                raise InvalidRequestError("tools: each needs a name, and a namespace also its tools.")
        flat = flat_name(name, namespace)
        description = "\n\n".join(str(text) for text in (preface, tool.get("description")) if text)
        self.functions.append({"name": flat, "description": description, "parameters": parameters})
        self.origins.setdefault(flat, ToolOrigin(name, namespace, custom=tool["type"] == "custom"))

    def _custom_tool_schema(self, name: str, input_format: object) -> Json:
        """Return the parameters of the function that stands for a custom tool."""
        description = "The tool's whole input, as plain text."
        match input_format:
            case {"syntax": syntax, "definition": definition}:
                description += f" It must match this {syntax} grammar:\n{definition}"
                self.warnings.append(f"The grammar of {name!r} was shown to the model, but not enforced.")
        return {
            "type": "object",
            "properties": {CUSTOM_TOOL_ARGUMENT: {"type": "string", "description": description}},
            "required": [CUSTOM_TOOL_ARGUMENT],
            "additionalProperties": False,
        }


class CustomToolInput:
    """A streaming parser that takes a custom tool's input out of the JSON arguments that the model writes.

    The arguments are an object whose only value is a string.
    """

    def __init__(self) -> None:
        self._pending = ""
        self._in_string = False

    def feed(self, piece: str) -> str:
        """Take the next piece of the JSON, and return the characters of the input that it completes."""
        self._pending += piece
        if not self._in_string:
            if not (start := _STRING_START.search(self._pending)):
                return ""
            self._in_string, self._pending = True, self._pending[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._pending)
        assert whole
        self._pending = self._pending[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))


def flat_name(name: object, namespace: object = None) -> str:
    """Return the name by which the model knows a tool, which is prefixed with its namespace, if any."""
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else str(name)


def convert_tool_choice(given: str | Json) -> str | Json:
    """Convert the API's `tool_choice` to Corral's."""
    match given:
        case str():
            return given
        case {"type": "allowed_tools", "tools": [*tools]}:
            return {"names": [*map(_chosen_name, tools)], "required": given.get("mode") == "required"}
    return {"names": [_chosen_name(given)]}


def _chosen_name(tool: Any) -> str:
    match tool:
        case {"type": "function" | "custom", "name": str(name)}:
            return flat_name(name, tool.get("namespace"))
    raise InvalidRequestError(
        "tool_choice can name only function and custom tools, each by its type and name."
    )
