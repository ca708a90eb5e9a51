"""Request bodies."""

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

_ALTERNATIVES = 5
# KoboldAI's server applies these. KoboldCpp does not, so its clients send them without meaning to be refused.
_UNAPPLIED = (
    *("use_story", "use_memory", "use_authors_note", "use_world_info", "use_userscripts", "soft_prompt"),
    *("frmttriminc", "frmtrmblln", "frmtrmspch", "frmtadsnsp"),
)


class _KoboldRequest(ApiRequest):
    @field_validator("model")
    @classmethod
    def _as_corral_names_it(cls, name: str | None) -> str | None:
        """Lite writes "kcpp" where a body wants a name."""
        return None if name in (None, "kcpp") else str(name).removeprefix(MODEL_PREFIX)


class GenerateRequest(_KoboldRequest, GenkeyRequest, GenerationRequest, LenientOptions):
    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {
        "audio": ([],),
        "prompt_logprobs": (),
    }

    prompt: str = ""
    images: list[str] = Field(default_factory=list)
    """In base64. The model sees them between `memory` and the prompt."""
    singleline: bool = False
    """End the reply at its first line break."""
    replace_instruct_placeholders: bool = True
    """Write the model's turn markers for `{{[INPUT]}}` and the like, in the prompt, `memory` and stop strings."""
    unapplied: list[str] = Field(default_factory=list, exclude=True)
    """Not for clients to set: the fields that the reply warns of."""

    @model_validator(mode="before")
    @classmethod
    def _note_the_unapplied(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return body | {"unapplied": [name for name in _UNAPPLIED if body.get(name)]}

    @model_validator(mode="before")
    @classmethod
    def _a_grammar_may_be_a_schema(cls, body: Any) -> Any:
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
    def _on_or_off(cls, given: Any) -> Any:
        return (_ALTERNATIVES if given else None) if isinstance(given, bool) else given

    @property
    def warning(self) -> str | None:
        names = ", ".join(self.unapplied)
        return f"Like KoboldCpp, Corral does not apply {names}." if names else None


class CountRequest(_KoboldRequest):
    prompt: str = ""
    special: bool = True
    """Count the token that opens a prompt too."""


class DetokenizeRequest(_KoboldRequest):
    ids: list[int] = Field(default_factory=list)


class EmbeddingRequest(_KoboldRequest, openai.EmbeddingRequest):
    truncate: bool = True
