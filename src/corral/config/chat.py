"""What a request may ask of a chat, beside its messages: tools, reasoning and the template's own switches."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, PydanticUserError, TypeAdapter, field_validator, model_validator

from corral.config.base import ConfigModel
from corral.config.values import Accepts

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Tool(ConfigModel):
    """A function that the model may call. It is also made from OpenAI's wrapper, or from a typed function."""

    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: dict[str, Any] = Field(
        default_factory=dict, validation_alias=AliasChoices("parameters", "input_schema")
    )
    """The JSON schema of its arguments."""

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, given: Any) -> Any:
        match given:
            case {"function": function}:
                return function
            case {"type": kind} if kind not in (None, "function"):
                raise ValueError(f"a tool of type {kind!r} is not supported, only functions")
        return _describe(given) if callable(given) else given

    @field_validator("name")
    @classmethod
    def _fits_every_format(cls, name: str) -> str:
        if not name.isprintable() or name != name.strip() or set(name) & set('"<>\\'):
            raise ValueError(f'{name!r} cannot be a name: leave out " < > \\, line breaks and outer spaces')
        return name


def _describe(function: Any) -> dict[str, Any]:
    name = getattr(function, "__name__", "")
    try:
        schema = TypeAdapter(function).json_schema()
    except (PydanticUserError, NameError) as error:
        raise ValueError(f"{name or function} has no JSON schema: {str(error).splitlines()[0]}") from None
    if schema.get("type") != "object":
        raise ValueError(f"{name} must take its arguments by keyword")
    return {"name": name, "description": inspect.cleandoc(function.__doc__ or ""), "parameters": schema}


class SomeTools(ConfigModel):
    """A `tool_choice` that allows only these tools. The prompt still lists all, so the cache holds."""

    names: tuple[str, ...] = Field(min_length=1)
    required: bool = True


_ToolChoice = Literal["auto", "none", "required"] | SomeTools


class ThinkingOptions(ConfigModel):
    reasoning_effort: Effort | None = None
    """`none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. Default: as the model's template has it."""

    reasoning_budget: int | None = Field(
        default=None,
        ge=-1,
        validation_alias=AliasChoices("reasoning_budget", "thinking_budget_tokens", "thinking_budget"),
    )
    """The tokens after which thinking is ended and the answer starts. 0: no thinking. -1: no limit."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the chat template, such as `enable_thinking`."""


class ChatOptions(ThinkingOptions):
    tools: Annotated[tuple[Tool, ...], Accepts(Iterable[Tool | Callable[..., Any]])] = ()
    """The functions that the model may call: OpenAI's tool objects or, in Python, typed functions."""

    tool_choice: Annotated[_ToolChoice, Accepts(_ToolChoice | str)] = "auto"
    """`auto`, `none`, `required`, a tool's name, or OpenAI's object that names one or several."""

    parallel_tool_calls: bool = True
    """Allow several calls in one reply."""

    continue_final_message: bool = True
    """If the last message is the assistant's, the reply continues it. Off: the reply is a new turn."""

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _a_name_or_openais_object(cls, given: Any) -> Any:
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
    def _the_choice_can_be_met(self) -> Self:
        names = Counter(tool.name for tool in self.tools)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two tools are named {twice[0]!r}")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is required, but there are no tools")
        chosen = self.tool_choice.names if isinstance(self.tool_choice, SomeTools) else ()
        if unknown := [name for name in chosen if name not in names]:
            raise ValueError(f"tool_choice names {unknown[0]!r}, which is not among the tools")
        return self

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, SomeTools):
            return [tool for tool in self.tools if tool.name in self.tool_choice.names]
        return [] if self.tool_choice == "none" else list(self.tools)

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        return choice.required if isinstance(choice, SomeTools) else choice == "required"
