"""The request types of Ollama's routes that run a model. Those that manage models are in `manage.py`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import ConfigDict, Field, field_validator, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import (
    ApiRequest,
    LenientOptions,
    PoolingRequest,
    Unsupported,
    logprobs_keyword,
)
from corral.config.base import ConfigModel
from corral.config.chat import Effort
from corral.config.options import Options

# The parameters that apply when a model is loaded, each with its no-op value.
LOAD_PARAMETERS = {
    "num_batch": 0,
    "num_gpu": -1,
    "main_gpu": 0,
    "num_thread": 0,
    "use_mmap": None,
    "use_mlock": False,
    "numa": False,
    "low_vram": False,
}

Template = Annotated[str, Field(max_length=32_000)]
"""A Go template that a client sends."""


class Parameters(LenientOptions):
    """A request's `options`, which a model stores as its `parameters`. Corral's own options are accepted too."""

    model_config = ConfigDict(extra="allow")

    @property
    def warning(self) -> str | None:
        """The warning about load-time parameters, which a request cannot change.

        Clients send them with every request, and a reload would stall every other client.
        """
        if names := ", ".join(load_parameters_in(self.model_extra or {})):
            return f"A request cannot change {names}. Use the model's parameters or the server's flags."
        return None


class Function(ConfigModel):
    """The name and arguments of a tool call."""

    name: str
    arguments: dict[str, Any] | str = Field(default_factory=dict)


class ToolCall(ConfigModel):
    """A tool call from an earlier turn."""

    id: str = ""
    function: Function


class Turn(ConfigModel):
    """One message of a conversation."""

    role: str
    content: str = ""
    thinking: str = ""
    images: tuple[str, ...] = ()
    """Images, each in base64."""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""


class ModelRequest(ApiRequest):
    """A request to run a model. If it has no input, it only loads or unloads the model."""

    options: Parameters = Parameters()


class ReplyRequest(ModelRequest):
    """A request to generate text: the base of /api/chat and /api/generate."""

    stream: bool = True
    format: dict[str, Any] | None = None
    """A JSON schema, or `json` for any object."""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=100)
    truncate: bool | None = None
    """Drop the oldest part of a prompt that is too long, and say so in `warning`. Default: on."""

    @field_validator(
        "format", mode="before", json_schema_input_type=dict[str, Any] | Literal["", "json"] | None
    )
    @classmethod
    def _read_format(cls, given: object) -> object:
        if given == "json":
            return {"type": "object"}
        if given != "" and not isinstance(given, dict):
            raise ValueError('give "json" or a JSON schema')
        return None if given == "" else given

    @field_validator("think", mode="before")
    @classmethod
    def _check_think(cls, given: object) -> object:
        if not isinstance(given, bool) and given not in get_args(Effort):
            raise ValueError("give true, false, low, medium, high or max")
        return given

    @field_validator("options")
    @classmethod
    def _refuse_unsupported_options(cls, options: Parameters) -> Parameters:
        if options.n > 1 or options.prompt_logprobs is not None:
            raise ValueError("n and prompt_logprobs are not supported here; use /v1/completions")
        return options

    @property
    def all_options(self) -> Options:
        """Corral's options, from both `options` and the top-level fields."""
        logprobs = logprobs_keyword(self)
        own = {"n": 1, "json_schema": self.format, "logprobs": logprobs, "truncate": self.truncate}
        given = {name: value for name, value in own.items() if value is not None}
        return Options.from_keywords(self.options.keywords() | given)

    @property
    def reasoning_options(self) -> Json:
        """The `think` field as keywords of `ChatOptions`."""
        if self.think is True:
            return {"chat_template_kwargs": {"enable_thinking": True}}
        return {} if self.think is None else {"reasoning_effort": self.think or "none"}


class ChatRequest(ReplyRequest):
    """A request to /api/chat."""

    messages: tuple[Turn, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()


class GenerateRequest(ReplyRequest):
    """A request to /api/generate."""

    unsupported: ClassVar[Unsupported] = {"width": (0,), "height": (0,), "steps": (0,)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: Template = ""
    """A Go template, in place of the model's own."""
    context: list[int] = Field(default_factory=list)
    """The `context` tokens of the previous reply, to continue from there."""
    raw: bool = False
    """Apply no template."""
    images: tuple[str, ...] = ()
    """Images, each in base64."""

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.raw and (self.template or self.system or self.context):
            raise ValueError("raw mode does not support template, system, or context; leave them out.")
        if self.suffix and (self.raw or self.template or self.context or self.images):
            raise ValueError("suffix cannot go with raw, template, context or images; leave them out.")
        return self


class EmbedRequest(ModelRequest, PoolingRequest):
    """A request to /api/embed."""

    input: str | list[str] = ""
    truncate: bool = True
    """Truncate an input that exceeds the context length, and say so in `warning`."""
    dimensions: int | None = None
    input_type: str | None = None


class EmbeddingsRequest(ModelRequest):
    """A request to the older /api/embeddings, which gives one vector that is not normalized."""

    prompt: str = ""


def load_parameters_in(given: dict[str, Any]) -> dict[str, Any]:
    """Return the load-time parameters that `given` sets to something other than their no-op value."""
    return {
        name: given[name] for name, no_op in LOAD_PARAMETERS.items() if given.get(name) not in (None, no_op)
    }


def is_bare(template: str) -> bool:
    """Return whether a Go template adds nothing. Clients send such a one with a prompt that they have formatted."""
    return bool(re.fullmatch(r"\{\{\s*\.Prompt\s*\}\}", template))
