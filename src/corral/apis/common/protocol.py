"""The base classes of every API's request types.

A field that Corral knows is either honoured or refused by name. An unknown field is ignored.
"""

from typing import Any, ClassVar, Protocol

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from corral.apis.common.reasoning import ReasoningFields
from corral.config.base import ConfigModel
from corral.config.options import OFF, Options
from corral.core.errors import InvalidRequestError
from corral.core.units import Duration

Unsupported = dict[str, tuple[object, ...]]
"""Fields that Corral cannot honour, each with its no-op values. Any other value but null is refused."""

_VLLM_UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), ([],)),
    "use_beam_search": (False,),
    "chat_template": ("",),
}
# The options that the keys of vLLM's `structured_outputs` stand for.
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_LLAMA_SERVER_UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("post_sampling_probs", "grammar_lazy"), (False,)),
    **dict.fromkeys(("grammar_triggers", "preserved_tokens", "image_data"), ([],)),
    "reasoning_budget_message": ("",),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek", "parsed"),
}


class OutputFormat(Protocol):
    """The object in which an API asks for structured output."""

    @property
    def enforced_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the reply must match, or None for free text."""


class ApiRequest(ConfigModel):
    """A request that names a model."""

    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None
    """A name from /v1/models. Default: `--default-model`, else the first model served."""
    keep_alive: Duration | None = None
    """How long the model stays loaded afterwards: seconds, a duration such as `1h30m`, or -1 for no limit."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        for name, value in body.items() if isinstance(body, dict) else ():
            if name in cls.unsupported and value not in (None, *cls.unsupported[name]):
                raise ValueError(f"{name} is not supported; send the request without it.")
        return body

    @property
    def names_stored_input(self) -> bool:
        """Whether part of the input is on the server, so that a small body may stand for a large one."""
        return False


class GenerationRequest(ApiRequest, Options):
    """A request to generate text. It takes Corral's options beside the API's own fields."""

    unsupported: ClassVar[Unsupported] = _VLLM_UNSUPPORTED | _LLAMA_SERVER_UNSUPPORTED

    stream: bool = False
    cache_prompt: bool = True
    """Whether to use the prefix cache. If false, the whole prompt is prefilled, and no other request reuses it."""

    @model_validator(mode="before")
    @classmethod
    def _convert_include_stop_str(cls, body: Any) -> Any:
        """Read vLLM's `include_stop_str_in_output` as the opposite of `trim_stop`."""
        match body:
            case {"include_stop_str_in_output": bool(included)} if body.get("trim_stop") is None:
                return body | {"trim_stop": not included}
        return body

    @model_validator(mode="before")
    @classmethod
    def _convert_structured_outputs(cls, body: Any) -> Any:
        """Read vLLM's `structured_outputs` as the options that it stands for."""
        if not isinstance(body, dict) or (given := body.get("structured_outputs")) is None:
            return body
        if not isinstance(given, dict):
            raise ValueError("structured_outputs must be an object.")
        asked = {key: value for key, value in given.items() if value not in (None, False)}
        if asked.pop("json_object", None):
            asked.setdefault("json", {"type": "object"})
        if isinstance(asked.get("json"), str):
            asked["json"] = from_json(asked["json"])
        for key in ("structural_tag", "whitespace_pattern"):
            if key in asked:
                raise ValueError(f"structured_outputs.{key} is not supported; send the request without it.")
        options = {name: asked[key] for key, name in _STRUCTURED_OUTPUTS.items() if key in asked}
        if twice := [name for name in options if body.get(name)]:
            raise ValueError(f"structured_outputs and {twice[0]} cannot be enforced together; give one.")
        return body | options

    def options_with_schema(self, field: str, output_format: OutputFormat | None) -> dict[str, Any]:
        """Return the options that the request sets, plus the schema of the format that its API carries in `field`."""
        if output_format is None:
            return self.keywords()
        if (schema := output_format.enforced_schema) is None:
            return {"json_schema": OFF} | self.keywords()
        if self.json_schema is not None:
            raise InvalidRequestError(f"{field} and json_schema cannot be enforced together; give one.")
        return self.keywords() | {"json_schema": schema}


class PoolingRequest(ApiRequest):
    """A request to embed or rerank texts."""

    truncate: bool = False
    """Truncate an input that exceeds the context length, and say so in `warning`, instead of refusing it."""

    @property
    def given_truncate(self) -> bool | None:
        """The request's own `truncate`. Without one, the model file's comes before the field's default."""
        return self.truncate if "truncate" in self.model_fields_set else None


class GenkeyRequest(ConfigModel):
    """A request with KoboldCpp's `genkey`."""

    genkey: str = Field(default="", max_length=256)
    """A key that the client chooses, to poll or abort the request from another connection."""


class LenientOptions(Options):
    """Options for the APIs that read a negative temperature or `top_k` as zero."""

    @field_validator("temperature", "top_k", mode="before")
    @classmethod
    def _clamp_to_zero(cls, given: Any) -> Any:
        return max(given, 0) if isinstance(given, int | float) else given


class BlocksRequest(GenerationRequest, ReasoningFields):
    """A request whose reply is one list of blocks, with no place for several choices or for logprobs."""

    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {
        "logprobs": (),
        "top_logprobs": (0,),
        "n_probs": (0,),
        "prompt_logprobs": (),
    }

    @field_validator("n")
    @classmethod
    def _refuse_several_choices(cls, n: int) -> int:
        if n > 1:
            raise ValueError("more than one reply is not supported here; use /v1/chat/completions")
        return n

    def options_with_schema(self, field: str, output_format: OutputFormat | None) -> dict[str, Any]:
        # A model file may ask for more replies.
        return super().options_with_schema(field, output_format) | {"n": 1}


def logprobs_keyword(body: Any) -> object:
    """Return the `logprobs` option for a body that has a switch `logprobs` and a count `top_logprobs`."""
    if body.logprobs or body.top_logprobs:
        return body.top_logprobs
    return OFF if "logprobs" in body.model_fields_set else None


def wrap_text_part(given: Any) -> Any:
    """Read a string as one text part, where a list of content parts is expected."""
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


def image_part(image: str) -> dict[str, Any]:
    """Make a content part from an image in bare base64 or in a data URL."""
    return {"image": image if image.startswith("data:") else f"data:;base64,{image}"}
