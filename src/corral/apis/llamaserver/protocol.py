"""Request bodies."""

from typing import Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt, field_validator, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest, GenerationRequest, LenientOptions, Unsupported
from corral.apis.openai import protocol as openai
from corral.catalog import ModelFile
from corral.config.base import ConfigModel
from corral.config.options import Options

RANDOM_SEED = 0xFFFFFFFF


class NativeRequest(GenerationRequest, LenientOptions):
    """`id_slot`, `n_cache_reuse` and `speculative.*` change only the speed there, and are ignored here."""

    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {"prompt_logprobs": ()}

    logprobs: int | None = Field(
        default=None, ge=0, le=100, validation_alias=AliasChoices("n_probs", "logprobs")
    )
    """Give `completion_probabilities`, with this many alternatives to each token. 0: off."""
    return_tokens: bool = False
    """Fill in `tokens` in a whole reply. A stream always has them."""
    response_fields: list[str] = Field(default_factory=list)
    """Give only these fields of the reply, such as `content` or `timings/prompt_n`."""
    n_indent: int = Field(default=0, ge=0)
    """End the reply at a line that is indented by fewer characters."""
    t_max_predict_ms: int = 0
    """End the reply at the first line break after this long. 0 or less: off."""
    return_progress: bool = False
    timings_per_token: bool = False
    """These two are not applied, and the reply warns of that."""
    infill_sampler: bool = False
    """`samplers` named `infill`, which is not applied either."""

    @model_validator(mode="before")
    @classmethod
    def _without_the_infill_sampler(cls, body: Any) -> Any:
        match body:
            case {"samplers": [*names]} if "infill" in names:
                return body | {
                    "samplers": [name for name in names if name != "infill"],
                    "infill_sampler": True,
                }
        return body

    @property
    def options(self) -> Options:
        options = self.given(Options) | {"n": self.n, "logprobs": self.logprobs or None}
        if self.seed == RANDOM_SEED:
            del options["seed"]
        return Options.from_keywords(options)

    @property
    def warning(self) -> str | None:
        asked = {
            "return_progress": self.return_progress,
            "timings_per_token": self.timings_per_token,
            "the infill sampler": self.infill_sampler,
        }
        names = ", ".join(name for name, is_asked in asked.items() if is_asked)
        return f"Corral does not apply {names}." if names else None


class Multimodal(ConfigModel):
    prompt_string: str
    multimodal_data: list[str] = Field(default_factory=list)
    """In base64: an image for each `<__media__>` in the text."""


OnePrompt = str | list[StrictInt | str] | Multimodal


class CompletionRequest(NativeRequest):
    prompt: OnePrompt | list[OnePrompt]
    """Text, token ids, a mix of both, or text with images; or a list of those."""

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_complaint(cls, given: Any, validate: Any) -> Any:
        try:
            if given != []:
                return validate(given)
        except ValueError:
            pass
        raise ValueError(
            "give text, token ids, a mix of both, an object with prompt_string, or a list of those"
        )

    @property
    def prompts(self) -> list[OnePrompt]:
        """A list is one prompt if it holds a token id."""
        given: Any = self.prompt
        several = isinstance(given, list) and not any(isinstance(item, int) for item in given)
        return list(given) if several else [given]


class File(ConfigModel):
    filename: str = "tmp"
    text: str


class InfillRequest(NativeRequest):
    input_prefix: str
    input_suffix: str
    input_extra: list[File] = Field(default_factory=list)
    """Other files that the model should see."""
    prompt: str = ""
    """Goes at the end of the prefix."""


class TokenizeRequest(ApiRequest):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(ApiRequest):
    tokens: list[int] = Field(default_factory=list)


class EmbeddingRequest(openai.EmbeddingRequest):
    input: str | list[Any] = Field(validation_alias=AliasChoices("input", "content"))
    embd_normalize: int = Field(default=2, ge=-1, le=64)
    """-1: as the model gives it. 0: scaled to 16-bit integers. Otherwise, to length 1 in that p-norm."""


class RerankRequest(openai.RerankRequest):
    as_tei: bool = False
    """Answer with a bare list, as Text Embeddings Inference does. `texts` in place of `documents` sets it."""
    return_text: bool = False

    @model_validator(mode="before")
    @classmethod
    def _texts_ask_for_a_list(cls, body: Any) -> Any:
        return body | {"as_tei": True} if isinstance(body, dict) and body.get("texts") is not None else body


# MERGED: llama-server's defaults, and options under the names by which it reports them.


DEFAULTS = Options.from_keywords({"dry_penalty_last_n": 64})
"""The others are Corral's too."""

_SAME_NAME = {
    *("temperature", "dynatemp_range", "dynatemp_exponent"),
    *("top_k", "top_p", "min_p", "top_n_sigma", "typical_p"),
    *("xtc_probability", "xtc_threshold", "adaptive_target", "adaptive_decay", "samplers"),
    *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "stop", "n_keep", "ignore_eos"),
}


def defaults_of(file: ModelFile) -> Options:
    own = {name: value for name, value in file.defaults.items() if name in Options.model_fields}
    return Options.from_keywords(own).over(DEFAULTS)


def settings(options: Options) -> Json:
    length = -1 if options.max_tokens is None else options.max_tokens
    return options.model_dump(include=_SAME_NAME) | {
        "seed": RANDOM_SEED if options.seed is None else options.seed,
        "n_predict": length,
        "max_tokens": length,
        "n_probs": options.logprobs or 0,
        "grammar": options.grammar or "",
        "logit_bias": [{"token": token, "bias": bias} for token, bias in options.logit_bias.items()],
        "lora": [adapter.model_dump() for adapter in options.adapters],
    }
