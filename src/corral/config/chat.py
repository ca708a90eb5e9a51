"""The request options of a chat: tools, reasoning and variables for the chat template."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, PydanticUserError, TypeAdapter, field_validator, model_validator

from corral.config.base import ConfigModel
from corral.config.values import Accepts

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
"""The names under which chat templates take an effort."""
_REASONING_SWITCHES = ("enable_thinking", "thinking")
_RARER_SCHEMA_KEYS = (
    "schema",
    "args_schema",
    "params_json_schema",
    "parameter_definitions",
    "params",
    "arguments",
    "args",
)
# An object's schema may consist of only these. Any other key whose value is a schema is an argument's name.
_SUBSCHEMA_KEYS = {
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
}


def is_template_name(text: str) -> bool:
    """Whether a text has the form of a name of llama.cpp's built-in templates, such as `chatml` or `granite-4.0`."""
    return bool(re.fullmatch(r"[a-z][a-z\d_-]*(\.\d+)?", text))


class Tool(ConfigModel):
    """A function that the model may call. The `tools` option also takes OpenAI's tool objects and typed functions."""

    name: str = Field(min_length=1, max_length=256)
    """The name by which the model calls the tool."""
    description: str = ""
    """What the tool does, for the model to read. For a Python function, this is its docstring."""
    parameters: dict[str, Any] = Field(
        default_factory=dict,
        validation_alias=AliasChoices(
            "parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema"
        ),
    )
    """The JSON schema of the tool's arguments. Anthropic's, MCP's and Gemini's names for it work too."""

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, given: Any) -> Any:
        match given:
            case {"function": dict()}:
                return flat_tool(given)
            case {"function": function}:
                return function
            case {"type": kind} if kind not in (None, "function"):
                raise ValueError(f"a tool of type {kind!r} is not supported, only functions")
            case dict():
                return flat_tool(given)
        return _describe_function(given) if callable(given) else given

    @field_validator("name")
    @classmethod
    def _check_name_suits_every_format(cls, name: str) -> str:
        if not name.isprintable() or name != name.strip() or set(name) & set('"<>\\'):
            raise ValueError(f'{name!r} cannot be a name: leave out " < > \\, line breaks and outer spaces')
        return name


def flat_tool(given: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's definition with its name at the top, and the schema of its arguments as `parameters`.

    A schema that went unnoticed would make every call's arguments empty, so each form that frameworks write is read.
    """
    if isinstance(function := given.get("function"), dict):
        given = {key: value for key, value in given.items() if key != "function"} | function
    candidates = [given[key] for key in Tool.spellings()["parameters"] if given.get(key) is not None]
    if not candidates:  # The rarer keys can also hold something else, such as a framework's own settings.
        candidates = [given[key] for key in _RARER_SCHEMA_KEYS if isinstance(given.get(key), dict)]
        if isinstance(given.get("properties"), dict):
            candidates.append(
                {key: given[key] for key in ("properties", "required", "$defs") if key in given}
            )
    return given | {"parameters": _as_schema(next(filter(None, candidates), None))}


def _as_schema(given: Any) -> Any:
    """Unwrap a schema as Bedrock and the AI SDK wrap it, or make one of a bare map of arguments."""
    if not isinstance(given, dict):
        return given
    is_bare = not given.keys() & _SUBSCHEMA_KEYS and all(map(_describes_value, given.values()))
    if not (is_bare and len(given) > 1):  # Beside other arguments, `json` is one more.
        match given.get("json", given.get("jsonSchema")):
            case {"properties": dict()} | {"type": "object"} as schema:
                return schema
    return {"type": "object", "properties": given} if is_bare else given


def _describes_value(given: Any) -> bool:
    match given:
        case {"type": str() | list()} | {"enum": list()}:
            return True
    return False


def _describe_function(function: Any) -> dict[str, Any]:
    """Make a tool's fields from the name, docstring and type annotations of a Python function."""
    name = getattr(function, "__name__", "")
    try:
        schema = TypeAdapter(function).json_schema()
    except (PydanticUserError, NameError) as error:
        raise ValueError(f"{name or function} has no JSON schema: {str(error).splitlines()[0]}") from None
    if schema.get("type") != "object":
        raise ValueError(f"{name} must take its arguments by keyword")
    return {"name": name, "description": inspect.cleandoc(function.__doc__ or ""), "parameters": schema}


class SomeTools(ConfigModel):
    """A `tool_choice` that allows only the named tools. The prompt still lists all, so its cached prefix holds."""

    names: tuple[str, ...] = Field(min_length=1)
    required: bool = True
    """Whether the model must call one of them."""


_ToolChoice = Literal["auto", "none", "required"] | SomeTools


class ReasoningOptions(ConfigModel):
    """The options that control a model's reasoning."""

    reasoning_effort: Effort | None = None
    """How much the model reasons: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.

    The chat template gets the nearest effort that it takes. Default: the model reasons, with its own default effort.
    """

    reasoning_budget: int | None = Field(
        default=None,
        ge=-1,
        validation_alias=AliasChoices(
            "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget"
        ),
    )
    """The number of reasoning tokens after which the answer is made to start. 0: no reasoning. -1: no limit."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the chat template, such as `enable_thinking`."""

    @property
    def wants_reasoning(self) -> bool | None:
        """Whether the options turn reasoning on or off, or None if they do not say. Any that says off wins."""
        variables = self.chat_template_kwargs
        votes = [bool(variables[name]) for name in _REASONING_SWITCHES if variables.get(name) is not None]
        if self.reasoning_effort:
            votes.append(self.reasoning_effort != "none")
        if self.reasoning_budget is not None:
            votes.append(self.reasoning_budget != 0)
        return all(votes) if votes else None


class ChatOptions(ReasoningOptions):
    """The options that a chat takes in addition to `Options`. Each field is a keyword of `Engine.chat`."""

    tools: Annotated[tuple[Tool, ...], Accepts(Iterable[Tool | Callable[..., Any]])] = ()
    """The functions that the model may call: OpenAI's tool objects or, in Python, typed functions."""

    tool_choice: Annotated[_ToolChoice, Accepts(_ToolChoice | str)] = "auto"
    """Which tools the model may or must call.

    It is `auto`, `none`, `required`, a tool's name, or OpenAI's object that names one tool or several.
    """

    parallel_tool_calls: bool = True
    """Allow several tool calls in one reply."""

    continue_final_message: bool = True
    """If the last message is the assistant's, the reply continues it. When off, the reply is a new turn."""

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _parse_tool_choice(cls, given: Any) -> Any:
        match given:
            case "auto" | "none" | "required":
                return given
            case str(name) | {"function": {"name": name}} | {"name": name}:
                return {"names": [name]}
            case {"allowed_tools": {"tools": [*tools], **rest}} | {"tools": [*tools], **rest}:
                names = [Tool.model_validate(tool).name for tool in tools]
                return {"names": names, "required": rest.get("mode") == "required"}
        return given

    @model_validator(mode="after")
    def _check_tool_choice(self) -> Self:
        names = Counter(tool.name for tool in self.tools)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two tools are named {twice[0]!r}")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is required, but there are no tools")
        chosen = self.tool_choice.names if isinstance(self.tool_choice, SomeTools) else ()
        if unknown := [name for name in chosen if name not in names]:
            raise ValueError(f"tool_choice names {unknown[0]!r}, which is not among the tools")
        return self

    def with_defaults(self, defaults: "ChatOptions") -> "ChatOptions":
        """Return these options, with a model's `defaults` for those that are not set here.

        Template variables add up. If these options turn reasoning on, no default turns it off again.
        """
        under, variables = defaults.given(ChatOptions), defaults.chat_template_kwargs
        if self.reasoning_effort:
            variables = {name: value for name, value in variables.items() if name not in EFFORT_VARIABLES}
        if self.wants_reasoning:
            variables = {name: value for name, value in variables.items() if name not in _REASONING_SWITCHES}
            under["reasoning_effort"] = (
                None if defaults.reasoning_effort == "none" else defaults.reasoning_effort
            )
            under["reasoning_budget"] = defaults.reasoning_budget or None
        if "tools" in self.model_fields_set and defaults.tool_choice != "none":
            under.pop("tool_choice", None)  # It is a choice among the tools that these replace.
        return ChatOptions.from_keywords(
            under | self.given(ChatOptions) | {"chat_template_kwargs": variables | self.chat_template_kwargs}
        )

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` lets the model call."""
        if isinstance(self.tool_choice, SomeTools):
            return [tool for tool in self.tools if tool.name in self.tool_choice.names]
        return [] if self.tool_choice == "none" else list(self.tools)

    @property
    def must_call(self) -> bool:
        """Whether `tool_choice` requires a tool call."""
        choice = self.tool_choice
        return choice.required if isinstance(choice, SomeTools) else choice == "required"
