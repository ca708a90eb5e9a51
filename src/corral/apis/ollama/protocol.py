"""The bodies of requests to a model."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import ConfigDict, Field, field_validator, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest, LenientOptions, Unsupported, image_part
from corral.catalog.templates import ollama
from corral.catalog.templates.go import GoTemplate
from corral.config.base import ConfigModel
from corral.config.chat import Effort
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError, ModelError
from corral.server.context import require_admin

# MERGED: A request's `options`, which a model has as its `parameters`.


DEFAULTS = Options(top_p=0.9, min_p=0, n_keep=4, truncate=True)
"""Where Ollama's differ from ours."""

# Those that belong to a model's load, each with the value that asks for nothing.
_AT_LOAD = {
    "num_batch": 0,
    "num_gpu": -1,
    "main_gpu": 0,
    "num_thread": 0,
    "use_mmap": None,
    "use_mlock": False,
    "numa": False,
    "low_vram": False,
}
_RETIRED = ("penalize_newline", "f16_kv", "logits_all", "vocab_only", "embedding_only")
# Clients read these in what /api/show tells.
_OLLAMAS_NAMES = {
    "context": "num_ctx",
    "batch_tokens": "num_batch",
    "gpu_layers": "num_gpu",
    "threads": "num_thread",
    "mmap": "use_mmap",
    "max_tokens": "num_predict",
    "n_keep": "num_keep",
}


class Parameters(LenientOptions):
    """Corral's own options are taken here too."""

    model_config = ConfigDict(extra="allow")

    @property
    def unapplied(self) -> str | None:
        """A warning. Clients send these with every request, and a reload would stall everybody else."""
        if names := ", ".join(_at_load(self.model_extra or {})):
            return f"A request cannot change {names}. Use the model's parameters or the server's flags."
        return None


def of_a_model(given: dict[str, Any]) -> dict[str, Any]:
    """As settings and defaults. Any other setting may name a file, and so is not for the network to set."""
    rest = {name: value for name, value in given.items() if name not in (*_AT_LOAD, *_RETIRED, "num_ctx")}
    settings = Settings.from_keywords(_at_load(given) | {"num_ctx": given.get("num_ctx") or None})
    return settings.given(Settings) | Options.from_keywords(rest).given(Options)


def listed(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """Of a model's settings and defaults, with a pair for each stop string."""
    return [
        (_OLLAMAS_NAMES.get(name, name), item)
        for name, value in values.items()
        if name in _OLLAMAS_NAMES or name in Options.model_fields
        for item in (value if name == "stop" else [value])
    ]


def _at_load(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name, idle in _AT_LOAD.items() if given.get(name) not in (None, idle)}


# MERGED: Ollama's messages and tools, in the form that the other dialects share.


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


# MERGED: A client's Go template, as Jinja.


Template = Annotated[str, Field(max_length=32_000)]


def as_jinja(template: str) -> str:
    require_admin("A template, which is a program that the model's process runs,")
    try:
        return ollama.chat(GoTemplate(template, "template"))
    except ModelError as error:
        raise InvalidRequestError(str(error)) from None


def is_bare(template: str) -> bool:
    """It adds nothing: clients say so to send a prompt that they have formatted themselves."""
    return bool(re.fullmatch(r"\{\{\s*\.Prompt\s*\}\}", template))


class ModelRequest(ApiRequest):
    options: Parameters = Parameters()


class ReplyRequest(ModelRequest):
    stream: bool = True
    format: dict[str, Any] | None = None
    """A JSON schema, or `json` for any object."""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=100)
    truncate: bool | None = None
    """Cut the oldest part of too long a prompt, and say so in `warning`. Default: on."""

    @field_validator(
        "format", mode="before", json_schema_input_type=dict[str, Any] | Literal["", "json"] | None
    )
    @classmethod
    def _json_or_a_schema(cls, given: object) -> object:
        if given == "json":
            return {"type": "object"}
        if given != "" and not isinstance(given, dict):
            raise ValueError('give "json" or a JSON schema')
        return None if given == "" else given

    @field_validator("think", mode="before")
    @classmethod
    def _a_switch_or_a_level(cls, given: object) -> object:
        if not isinstance(given, bool) and given not in get_args(Effort):
            raise ValueError("give true, false, low, medium, high or max")
        return given

    @field_validator("options")
    @classmethod
    def _one_reply(cls, options: Parameters) -> Parameters:
        if options.n > 1 or options.prompt_logprobs is not None:
            raise ValueError("n and prompt_logprobs are not supported here; use /v1/completions")
        return options

    @property
    def all_options(self) -> Options:
        scored = self.top_logprobs if self.logprobs or self.top_logprobs else None
        own = {"json_schema": self.format, "logprobs": scored, "truncate": self.truncate}
        given = {name: value for name, value in own.items() if value is not None}
        return Options.from_keywords(self.options.given(Options) | given)

    @property
    def thinking(self) -> Json:
        """As chat options."""
        if self.think is True:
            return {"chat_template_kwargs": {"enable_thinking": True}}
        return {} if self.think is None else {"reasoning_effort": self.think or "none"}


class ChatRequest(ReplyRequest):
    messages: tuple[Turn, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()


class GenerateRequest(ReplyRequest):
    unsupported: ClassVar[Unsupported] = {"width": (0,), "height": (0,), "steps": (0,)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: Template = ""
    """A Go template, in place of the model's own."""
    context: list[int] = Field(default_factory=list)
    """From the last reply, to go on from there."""
    raw: bool = False
    """Apply no template."""
    images: tuple[str, ...] = ()
    """In base64."""

    @model_validator(mode="after")
    def _the_fields_agree(self) -> Self:
        if self.raw and (self.template or self.system or self.context):
            raise ValueError("raw mode does not support template, system, or context; leave them out.")
        if self.suffix and (self.raw or self.template or self.context or self.images):
            raise ValueError("suffix cannot go with raw, template, context or images; leave them out.")
        return self


class EmbedRequest(ModelRequest):
    input: str | list[str] = ""
    truncate: bool = True
    """Cut an input that is longer than the model's window, and say so in `warning`."""
    dimensions: int | None = None


class EmbeddingsRequest(ModelRequest):
    prompt: str = ""
