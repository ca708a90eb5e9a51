"""The request types of KoboldAI's and KoboldCpp's routes."""

import json
from typing import Any, ClassVar

from pydantic import Field, field_validator, model_validator

from corral.apis.common.protocol import (
    ApiRequest,
    GenerationRequest,
    GenkeyRequest,
    LenientOptions,
    Unsupported,
)
from corral.apis.openai import protocol as openai

MODEL_PREFIX = "koboldcpp/"
"""The prefix with which KoboldCpp reports a model's name."""

_TOP_LOGPROBS = 5
"""The number of alternatives to each token that `logprobs: true` asks for."""

# KoboldAI's server applies these fields and KoboldCpp ignores them, so clients do not expect a refusal.
_UNAPPLIED_FIELDS = (
    *("use_story", "use_memory", "use_authors_note", "use_world_info", "use_userscripts", "soft_prompt"),
    *("frmttriminc", "frmtrmblln", "frmtrmspch", "frmtadsnsp"),
)


class _KoboldRequest(ApiRequest):
    @field_validator("model")
    @classmethod
    def _strip_model_prefix(cls, name: str | None) -> str | None:
        """Convert a model's name to Corral's. KoboldAI Lite sends `kcpp` where it has no name to give."""
        return None if name in (None, "kcpp") else str(name).removeprefix(MODEL_PREFIX)


class GenerateRequest(_KoboldRequest, GenkeyRequest, GenerationRequest, LenientOptions):
    """A request to /api/v1/generate or /api/extra/generate/stream."""

    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {
        "audio": ([],),
        "prompt_logprobs": (),
    }

    prompt: str = ""
    images: list[str] = Field(default_factory=list)
    """Images, each in base64. The model sees them between `memory` and the prompt."""
    singleline: bool = False
    """End the reply at its first line break."""
    replace_instruct_placeholders: bool = True
    """Write the model's turn markers for `{{[INPUT]}}` and the like, in the prompt, `memory` and stop strings."""
    unapplied: list[str] = Field(default_factory=list, exclude=True)
    """The ignored fields that the reply warns of. Corral fills this in, and overwrites a client's value."""

    @model_validator(mode="before")
    @classmethod
    def _list_unapplied(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return body | {"unapplied": [name for name in _UNAPPLIED_FIELDS if body.get(name)]}

    @model_validator(mode="before")
    @classmethod
    def _accept_schema_as_grammar(cls, body: Any) -> Any:
        match body:
            case {"grammar": dict(schema)}:
                return body | {"grammar": None, "json_schema": schema or None}
            case {"grammar": str(text)} if text.lstrip().startswith("{"):
                try:
                    return body | {"grammar": None, "json_schema": json.loads(text)}
                except (ValueError, RecursionError):
                    raise ValueError("grammar starts as a JSON schema does, but is not valid JSON") from None
        return body

    @field_validator("logprobs", mode="before")
    @classmethod
    def _accept_boolean(cls, given: Any) -> Any:
        return (_TOP_LOGPROBS if given else None) if isinstance(given, bool) else given

    @property
    def warning(self) -> str | None:
        """The warning about the fields that Corral ignores, if the request sets any."""
        names = ", ".join(self.unapplied)
        return f"Like KoboldCpp, Corral does not apply {names}." if names else None


class CountRequest(_KoboldRequest):
    """A request to /api/extra/tokencount."""

    prompt: str = ""
    special: bool = True
    """Include the BOS token."""


class DetokenizeRequest(_KoboldRequest):
    """A request to /api/extra/detokenize."""

    ids: list[int] = Field(default_factory=list)


class EmbeddingRequest(_KoboldRequest, openai.EmbeddingRequest):
    """A request to /api/extra/embeddings. Unlike OpenAI's, it truncates a long input by default."""

    truncate: bool = True
