"""The bodies of requests to a model."""

from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest, Unsupported
from corral.config.chat import Effort
from corral.core.options import Options
from corral.server.ollama.messages import Turn
from corral.server.ollama.parameters import Parameters
from corral.server.ollama.templates import Template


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
