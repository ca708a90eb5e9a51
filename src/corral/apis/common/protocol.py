"""What request bodies share. A field that we know is honoured or refused by name; an unknown one is ignored."""

from typing import Any, ClassVar

from pydantic import Field, field_validator, model_validator

from corral.apis.common.reasoning import ReasoningFields
from corral.config.base import ConfigModel
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.units import Duration

Unsupported = dict[str, tuple[object, ...]]
"""Fields that Corral cannot honour, each with the values that ask for nothing."""

_OF_VLLM: Unsupported = {
    **dict.fromkeys(("structured_outputs", "truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), ([],)),
    "use_beam_search": (False,),
    "chat_template": ("",),
}
_OF_LLAMA_SERVER: Unsupported = {
    **dict.fromkeys(("post_sampling_probs", "grammar_lazy"), (False,)),
    **dict.fromkeys(("grammar_triggers", "preserved_tokens", "image_data"), ([],)),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek", "parsed"),
}


class ApiRequest(ConfigModel):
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


class GenerationRequest(ApiRequest, Options):
    """Every dialect takes Corral's own options beside its own."""

    unsupported: ClassVar[Unsupported] = _OF_VLLM | _OF_LLAMA_SERVER

    stream: bool = False
    cache_prompt: bool = True
    """Off: compute the whole prompt, and share none of it."""

    @model_validator(mode="before")
    @classmethod
    def _with_vllms_opposite_of_trim_stop(cls, body: Any) -> Any:
        match body:
            case {"include_stop_str_in_output": True} if body.get("trim_stop") is None:
                return body | {"trim_stop": False}
        return body

    def with_schema(self, field: str, schema: dict[str, Any] | None) -> dict[str, Any]:
        """The options that were given, and the schema that the dialect has in `field`."""
        if schema is None:
            return self.given(Options)
        if self.json_schema is not None:
            raise InvalidRequestError(f"{field} and json_schema cannot be enforced together; give one.")
        return self.given(Options) | {"json_schema": schema}


class GenkeyRequest(ConfigModel):
    genkey: str = Field(default="", max_length=256)
    """KoboldCpp's: chosen by the client, to poll or abort a request from another connection."""


class LenientOptions(Options):
    """For the servers that take a temperature or a `top_k` below zero as zero."""

    @field_validator("temperature", "top_k", mode="before")
    @classmethod
    def _less_than_zero_is_zero(cls, given: Any) -> Any:
        return max(given, 0) if isinstance(given, int | float) else given


class BlocksRequest(GenerationRequest, ReasoningFields):
    """For a dialect whose reply is one list of blocks, with no place for choices or log-probabilities."""

    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {
        "logprobs": (),
        "top_logprobs": (0,),
        "n_probs": (0,),
        "prompt_logprobs": (),
    }

    @field_validator("n")
    @classmethod
    def _one_reply(cls, n: int) -> int:
        if n > 1:
            raise ValueError("more than one reply is not supported here; use /v1/chat/completions")
        return n


def one_text_part(given: Any) -> Any:
    """Where a list of parts is expected, a string is short for one."""
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


def image_part(image: str) -> dict[str, Any]:
    """From bare base64, or a data URL."""
    return {"image": image if image.startswith("data:") else f"data:;base64,{image}"}
