"""The request types of llama-server's own routes, its defaults, and the settings that its replies report."""

from typing import Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt, field_validator, model_validator

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest, GenerationRequest, LenientOptions, Unsupported
from corral.apis.openai import protocol as openai
from corral.catalog import ModelFile
from corral.config.base import ConfigModel
from corral.config.options import OFF, Options

_RANDOM_SEED = 0xFFFFFFFF
"""The seed by which llama-server's clients ask for a random one."""

DEFAULTS = Options.from_keywords({"dry_penalty_last_n": 64})
"""llama-server's defaults, where they differ from Corral's."""

# The options that llama-server reports under Corral's names.
_REPORTED_AS_IS = {
    *("temperature", "dynatemp_range", "dynatemp_exponent"),
    *("top_k", "top_p", "min_p", "top_n_sigma", "typical_p"),
    *("xtc_probability", "xtc_threshold", "adaptive_target", "adaptive_decay", "samplers"),
    *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "stop", "n_keep", "ignore_eos"),
}


class NativeRequest(GenerationRequest, LenientOptions):
    """A request to generate text: the base of /completion and /infill.

    `id_slot`, `n_cache_reuse` and `speculative.*` affect only the speed of llama-server, and Corral ignores them.
    """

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
    """Corral does not report the progress of a prefill, and the reply warns of that."""
    timings_per_token: bool = False
    """Corral gives timings only at the end, and the reply warns of that."""
    infill_sampler: bool = False
    """Whether `samplers` named `infill`. Corral does not apply that sampler, and the reply warns of that."""

    @model_validator(mode="before")
    @classmethod
    def _drop_infill_sampler(cls, body: Any) -> Any:
        match body:
            case {"samplers": [*names]} if "infill" in names:
                return body | {
                    "samplers": [name for name in names if name != "infill"],
                    "infill_sampler": True,
                }
        return body

    @property
    def options(self) -> Options:
        """Corral's options, from the request's fields."""
        options = self.keywords()
        if self.logprobs == 0:
            options["logprobs"] = OFF
        if self.seed == _RANDOM_SEED:
            options["seed"] = OFF
        return Options.from_keywords(options)

    @property
    def warning(self) -> str | None:
        """The warning about the features that Corral does not apply, if the request asks for any."""
        asked = {
            "return_progress": self.return_progress,
            "timings_per_token": self.timings_per_token,
            "the infill sampler": self.infill_sampler,
        }
        names = ", ".join(name for name, is_asked in asked.items() if is_asked)
        return f"Corral does not apply {names}." if names else None


class Multimodal(ConfigModel):
    """A prompt of text with images."""

    prompt_string: str
    multimodal_data: list[str] = Field(default_factory=list)
    """An image in base64 for each `<__media__>` in the text."""


OnePrompt = str | list[StrictInt | str] | Multimodal


class CompletionRequest(NativeRequest):
    """A request to /completion."""

    prompt: OnePrompt | list[OnePrompt]
    """Text, token ids, a mix of both, or text with images; or a list of those."""

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _simplify_error(cls, given: Any, validate: Any) -> Any:
        """Give one error for an invalid prompt, in place of one for each form that it could have had."""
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
        """The request's prompts. A list that holds a token id is a single prompt."""
        given: Any = self.prompt
        several = isinstance(given, list) and not any(isinstance(item, int) for item in given)
        return list(given) if several else [given]


class File(ConfigModel):
    """A file that gives an infill more context."""

    filename: str = "tmp"
    text: str


class InfillRequest(NativeRequest):
    """A request to /infill."""

    input_prefix: str
    input_suffix: str
    input_extra: list[File] = Field(default_factory=list)
    """Other files that the model should see."""
    prompt: str = ""
    """Text that is appended to the prefix."""


class TokenizeRequest(ApiRequest):
    """A request to /tokenize."""

    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(ApiRequest):
    """A request to /detokenize."""

    tokens: list[int] = Field(default_factory=list)


class EmbeddingRequest(openai.EmbeddingRequest):
    """A request to /embedding."""

    input: str | list[Any] = Field(validation_alias=AliasChoices("input", "content"))
    embd_normalize: int = Field(default=2, ge=-1, le=64)
    """How to scale each vector. -1: not at all. 0: to the range of 16-bit integers. p: to length 1 in the p-norm."""


class RerankRequest(openai.RerankRequest):
    """A request to /rerank."""

    as_tei: bool = False
    """Answer with a bare list, as Text Embeddings Inference does. `texts` in place of `documents` sets it."""
    return_text: bool = False

    @model_validator(mode="before")
    @classmethod
    def _detect_tei(cls, body: Any) -> Any:
        return body | {"as_tei": True} if isinstance(body, dict) and body.get("texts") is not None else body


def defaults_of(file: ModelFile) -> Options:
    """Return a model's default options, with llama-server's for those that it does not set."""
    own = {name: value for name, value in file.defaults.items() if name in Options.model_fields}
    return Options.from_keywords(own).over(DEFAULTS)


def settings(options: Options) -> Json:
    """Format options under llama-server's names, for `generation_settings` and /props."""
    length = -1 if options.max_tokens is None else options.max_tokens
    return options.model_dump(include=_REPORTED_AS_IS) | {
        "seed": _RANDOM_SEED if options.seed is None else options.seed,
        "n_predict": length,
        "max_tokens": length,
        "n_probs": options.logprobs or 0,
        "grammar": options.grammar or "",
        "logit_bias": [{"token": token, "bias": bias} for token, bias in options.logit_bias.items()],
        "lora": [adapter.model_dump() for adapter in options.adapters],
    }
