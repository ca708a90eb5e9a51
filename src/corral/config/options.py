"""`Options`: the sampling parameters and other settings of one generation request.

Each option is declared once, here, with the names that other programs give it. Its docstring is the help text that
users see, and its row in docs/reference.md.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from numbers import Integral
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from corral.config.base import ConfigModel
from corral.config.formulas import FORMULA_RULES, FormulaRules, Formulas
from corral.config.values import ZERO_IS_ONE, Accepts, Fraction, Penalty, Texts, absent_if
from corral.core import regex

FORBIDDING_BIAS = -1e30
"""The `logit_bias` that forbids a token. It is finite because JSON has no infinity."""
OFF = object()
"""The keyword's value that turns one of `_SWITCHABLE` off. Unlike None, it also overrides a model's default."""
_SWITCHABLE = ("seed", "logprobs", "json_schema")
# The length limit of a banned string or a DRY breaker. Each is compared with the reply after every token.
_MAX_TEXT_CHARACTERS = 1000
_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
# JSON's keys are texts, so one that spells a number is an id.
_TokenOrText = Annotated[int | str, Field(union_mode="left_to_right")]

Stage = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "top_a", "tfs", "typical_p", "top_p", "min_p", "xtc", "temperature"
]  # fmt: skip
"""A sampler that the `samplers` option can place in the chain."""
USUAL_ORDER: tuple[Stage, ...] = get_args(Stage)
KOBOLD_ORDER = (6, 0, 1, 3, 4, 2, 5)
"""KoboldCpp's default `sampler_order`."""

# The stages by KoboldCpp's ids, and by llama-server's names and letters.
_BY_ID: dict[int, list[Stage]] = {
    0: ["top_k"],
    1: ["top_a"],
    2: ["top_p", "min_p"],
    3: ["tfs"],
    4: ["typical_p"],
    5: ["temperature", "top_n_sigma"],
    6: ["penalties"],
}
_BY_NAME: dict[str, list[Stage]] = {stage.replace("_", ""): [stage] for stage in USUAL_ORDER}
_BY_NAME |= {"typp": ["typical_p"], "typ": ["typical_p"], "typical": ["typical_p"], "nucleus": ["top_p"]}
_BY_NAME |= {"temp": ["temperature"], "tfsz": ["tfs"], "adaptivep": []}  # Adaptive-p is always last.
_BY_LETTER = {"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "f": "tfs", "y": "typical_p"}
_BY_LETTER |= {"p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature", "a": "adaptive_p"}


def sampler_stages(given: Any) -> Any:
    """Convert a sampler order, given as ids, names or letters, to stages. Other values are left for validation."""
    if isinstance(given, str):
        given = [_BY_LETTER.get(letter, letter) for letter in given]
    if not isinstance(given, list | tuple):
        return given
    order = [stage for entry in given for stage in _stages_of(entry)]
    if given and all(isinstance(entry, int) for entry in given):
        order = ["dry", *order, "xtc"]  # These have no id.
    return tuple(dict.fromkeys(order)) or USUAL_ORDER


def _stages_of(entry: object) -> list[Stage]:
    name = str(entry).lower().replace("_", "").replace("-", "")
    found = _BY_ID.get(entry) if isinstance(entry, int) else _BY_NAME.get(name)
    if found is None:
        raise ValueError(f"{entry!r} is not a sampler; give ids from 0 to 6, or {', '.join(USUAL_ORDER)}")
    return found


class TruncationOptions(ConfigModel):
    """The options for a prompt that is too long for the context."""

    truncate: bool | None = None
    """Whether to drop the oldest part of a prompt that is too long for the context, and say so in `warning`.

    By default this is on only with `n_keep`, `memory`, `max_context_length` or `smart_context`.
    """

    n_keep: int = Field(default=0, ge=-1, validation_alias=AliasChoices("n_keep", "num_keep"))
    """The number of tokens at the start of a raw prompt that truncation always keeps. -1 keeps all of them."""

    memory: str = ""
    """Text that goes before a raw prompt, and that stays when the prompt is truncated.

    A request for a chat refuses it, and a model file gives it to raw prompts alone.
    """

    max_context_length: Annotated[int | None, absent_if(0, -1)] = Field(
        default=None,
        ge=2,
        validation_alias=AliasChoices("max_context_length", "truncation_length", "num_ctx"),
    )
    """A context length for this request, prompt and reply together, that is smaller than the model's."""

    smart_context: bool = Field(default=False, validation_alias=AliasChoices("smart_context", "smartcontext"))
    """Truncate a growing raw prompt at the same place each turn, so that the prefix cache keeps matching.

    This works even if the client drops the start of the text itself.
    """

    @property
    def trims(self) -> bool:
        """Whether a prompt that is too long is truncated, and not refused."""
        if self.truncate is not None:
            return self.truncate
        return bool(self.n_keep > 0 or self.memory or self.max_context_length or self.smart_context)


class PenaltyOptions(ConfigModel):
    """The options that make some tokens less likely, or forbid them."""

    repeat_penalty: Annotated[float, ZERO_IS_ONE] = Field(
        default=1.0,
        ge=0.01,
        le=100,
        validation_alias=AliasChoices("repeat_penalty", "repetition_penalty", "rep_pen"),
    )
    """Divides the positive logits, and multiplies the negative logits, of recent tokens. 1 or 0 turns it off."""

    repeat_last_n: int = Field(
        default=64,
        ge=-1,
        validation_alias=AliasChoices("repeat_last_n", "rep_pen_range", "repetition_penalty_range"),
    )
    """The number of recent tokens, of prompt and reply, that `repeat_penalty` covers. -1 covers all of them."""

    repeat_slope: float = Field(
        default=1.0, ge=0, le=100, validation_alias=AliasChoices("repeat_slope", "rep_pen_slope")
    )
    """The share of `repeat_penalty` for tokens that occur only in the older half of `repeat_last_n`.

    At 0, or at 1 or more, they get the whole penalty.
    """

    frequency_penalty: Penalty = 0.0
    """This is subtracted from a token's logit once for each time that the token occurs in the reply."""

    presence_penalty: Penalty = 0.0
    """This is subtracted from the logit of each token that occurs in the reply."""

    dry_multiplier: float = Field(default=0.0, ge=0, le=100)
    """The DRY penalty on the logit of a token that would extend a repeat of earlier text. 0 turns DRY off."""

    dry_base: float = Field(default=1.75, ge=0, le=100)
    """The DRY penalty grows by this factor with each further token of the repeat. Below 1, DRY is off."""

    dry_allowed_length: int = Field(default=2, ge=0, le=1000)
    """The length, in tokens, of the longest repeat that DRY does not penalize."""

    dry_penalty_last_n: int = Field(default=-1, ge=-1)
    """The number of recent tokens, of prompt and reply, in which DRY looks for repeats.

    -1 covers all of them. 0 turns DRY off, except under Kobold's `formulas`, where it also covers all.
    """

    dry_sequence_breakers: Annotated[tuple[str, ...], Accepts(str | Iterable[str])] = Field(
        default=("\n", ":", '"', "*"), max_length=64
    )
    """The texts at which a repeat ends for DRY. The default is line break, colon, quotation mark and asterisk."""

    logit_bias: Annotated[
        dict[_TokenOrText, float], Accepts(Mapping[Any, float] | Sequence[Sequence[Any]])
    ] = Field(default_factory=dict)
    """Token ids and the numbers to add to their logits, as a map or a list of pairs. `false` forbids the token.

    A text in place of an id stands for each of its tokens.
    """

    custom_token_bans: Annotated[tuple[int, ...], Accepts(str | Iterable[int])] = ()
    """The ids of tokens that are never sampled, as a list or as text with commas."""

    banned_strings: Texts = Field(
        default=(), max_length=768, validation_alias=AliasChoices("banned_tokens", "banned_strings")
    )
    """Words and phrases that never occur in the reply, in any case. On a match, generation rewinds and resamples."""

    @field_validator("banned_strings", "dry_sequence_breakers")
    @classmethod
    def _each_is_short(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        if any(len(text) > _MAX_TEXT_CHARACTERS for text in texts):
            raise ValueError(f"an entry is longer than {_MAX_TEXT_CHARACTERS} characters; give a part of it")
        return texts

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _a_list_or_its_json(cls, value: Any) -> Any:
        try:
            return json.loads(value or "[]") if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise ValueError("give a list of texts, or such a list as JSON") from None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _a_map_or_pairs(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
                raise ValueError("give a map of token ids to numbers, or a list of [id, number]")
            if not all(isinstance(token, Integral | str) for token, _ in value):
                raise ValueError("a pair must start with a token id or a text")
            value = {str(token): bias for token, bias in value}
        if isinstance(value, dict):
            return {token: FORBIDDING_BIAS if bias is False else bias for token, bias in value.items()}
        return value

    @field_validator("custom_token_bans", mode="before")
    @classmethod
    def _a_list_or_commas(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value


class OutputOptions(ConfigModel):
    """The options that end a reply and edit its text."""

    max_tokens: Annotated[int | None, absent_if(-1, -2)] = Field(
        default=None,
        ge=0,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_tokens", "n_predict", "num_predict", "max_new_tokens", "max_length"
        ),
    )
    """The maximum number of tokens in a reply.

    If it is absent or -1, the model file's limit applies, or else the reply may fill the context.
    """

    min_tokens: int = Field(default=0, ge=0, validation_alias=AliasChoices("min_tokens", "min_length"))
    """No token that ends the reply is sampled until the reply has this many tokens."""

    ignore_eos: bool = Field(
        default=False, validation_alias=AliasChoices("ignore_eos", "ban_eos_token", "use_default_badwordsids")
    )
    """Never sample an end-of-sequence (EOS) token."""

    bypass_eos: bool = False
    """Let the model sample an end-of-sequence token, and continue the reply after it."""

    stop: Texts = Field(
        default=(),
        validation_alias=AliasChoices(
            "stop", "stop_sequence", "stop_sequences", "stopping_strings", "stopwords"
        ),
    )
    """One or more stop strings, which end the reply and are left out of it."""

    stop_token_ids: tuple[int, ...] = Field(default=(), max_length=1024)
    """The ids of tokens that end the reply and are left out of it. They do not apply under a constraint."""

    trim_stop: bool = True
    """If this is off, the reply includes the stop string, or the token of `stop_token_ids`, that ended it."""

    render_special: bool = False
    """Write the names of control tokens in the reply, instead of leaving them out."""

    reply_prefix: str = Field(default="", max_length=10_000)
    """Text to put before the reply. The model does not see it."""

    echo: bool = False
    """Put the prompt before the reply. A conversation is echoed as its chat template renders it."""

    cutstrings: Texts = Field(default=(), max_length=256)
    """RE2 patterns whose matches are deleted from the reply. A stream then sends all its text at the end."""

    extract_regex: Texts = Field(default=(), max_length=256)
    """RE2 patterns whose first matches are joined and replace the reply, if there are any.

    A stream then sends all its text at the end.
    """

    trimspace: Texts = Field(
        default=(), max_length=256, validation_alias=AliasChoices("trimspace", "trimstrings")
    )
    """Texts to remove from the start of the reply. After each one, white space is stripped from both ends."""

    trimsuffix: Texts = Field(default=(), max_length=256)
    """Texts to remove from the end of the reply. After each one, white space is stripped from both ends."""

    @field_validator("cutstrings", "extract_regex")
    @classmethod
    def _patterns_compile(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in given:
            regex.compile_regex(pattern)
        return given


class SamplingOptions(ConfigModel):
    """The options that filter and reshape the distribution from which each token is drawn."""

    seed: Annotated[int | None, absent_if(-1)] = Field(
        default=None, validation_alias=AliasChoices("seed", "sampler_seed")
    )
    """The random seed, which makes sampling repeatable. With -1, or by default, each request gets a new seed."""

    temperature: float = Field(default=0.8, ge=0)
    """Divides the logits before a token is drawn. 0 is greedy decoding, which always picks the likeliest token."""

    top_k: int = Field(default=40, ge=-1)
    """Keep only this many of the likeliest tokens. 0 or -1 keeps all of them."""

    top_a: float = Field(default=0.0, ge=0)
    """Drop the tokens whose probability is below this times the square of the highest. 0 turns it off."""

    tfs: Annotated[Fraction, ZERO_IS_ONE] = Field(
        default=1.0, validation_alias=AliasChoices("tfs", "tfs_z", "tfz")
    )
    """Tail-free sampling: drop the flat tail that follows this share of the probabilities' curvature.

    1 or 0 turns it off.
    """

    typical_p: Annotated[Fraction, ZERO_IS_ONE] = Field(
        default=1.0, validation_alias=AliasChoices("typical_p", "typical")
    )
    """Keep the tokens nearest to the expected surprise, up to this cumulative probability. 1 or 0 turns it off."""

    top_p: Fraction = 0.95
    """Nucleus sampling: keep the likeliest tokens, up to this cumulative probability. 1 turns it off."""

    min_p: Fraction = 0.05
    """Drop the tokens whose probability is below this fraction of the highest. 0 turns it off."""

    top_n_sigma: float = Field(default=0.0, validation_alias=AliasChoices("top_n_sigma", "nsigma"))
    """Drop the tokens whose logit is over this many standard deviations below the highest. 0 or less turns it off."""

    xtc_probability: Fraction = 0.0
    """The chance, at each token, that XTC drops all but the least likely of the tokens above `xtc_threshold`.

    0 turns XTC ("exclude top choices") off.
    """

    xtc_threshold: Fraction = 0.1
    """The probability from which XTC counts a token as a top choice. Above 0.5, XTC is off."""

    dynatemp_range: float = Field(default=0.0, ge=0, le=100)
    """Dynamic temperature: lower the temperature by up to this where the model is sure, and raise it where it is not.

    0 turns it off.
    """

    dynatemp_exponent: float = Field(default=1.0, ge=0, le=100)
    """The power to which the relative entropy is raised when it sets the dynamic temperature."""

    smoothing_factor: float = Field(default=0.0, ge=0, le=100)
    """Quadratic sampling: after temperature, bend the logits into a parabola.

    The top token's close rivals gain, and the tail loses. 0 turns it off.
    """

    smoothing_curve: float = Field(default=1.0, ge=0, le=100)
    """A value above 1 adds a cubic term to the smoothing, which lowers the tail further."""

    adaptive_target: float = Field(default=-1.0, le=1)
    """Adaptive-p sampling: favor tokens whose probability is near this, on average.

    It is always the last sampler. 0 or less turns it off.
    """

    adaptive_decay: float = Field(default=0.9, ge=0, le=0.99)
    """The weight of earlier tokens in adaptive-p's moving average."""

    mirostat: int = Field(default=0, ge=0, le=2, validation_alias=AliasChoices("mirostat", "mirostat_mode"))
    """The version of Mirostat, 1 or 2, which holds the surprise near `mirostat_tau`. 0 turns it off.

    With Mirostat, the only other samplers that apply are the penalties, DRY and temperature.
    """

    mirostat_tau: float = Field(default=5.0, ge=0, le=100)
    """The surprise that Mirostat aims at, in bits per token."""

    mirostat_eta: float = Field(default=0.1, ge=0, le=100)
    """Mirostat's learning rate, which sets how fast it corrects itself."""

    samplers: Annotated[
        tuple[Stage, ...], BeforeValidator(sampler_stages), Accepts(str | Iterable[int | str])
    ] = Field(default=USUAL_ORDER, validation_alias=AliasChoices("samplers", "sampler_order"))
    """The order of the samplers, as llama-server's names or KoboldCpp's ids. One that is left out is not applied."""

    negative_prompt: str = ""
    """Classifier-free guidance: raw text whose continuation the reply is steered away from, by `guidance_scale`.

    It doubles the computation.
    """

    guidance_scale: Annotated[float, ZERO_IS_ONE] = Field(
        default=1.0,
        ge=0,
        le=100,
        validation_alias=AliasChoices("guidance_scale", "negative_prompt_scale", "cfg_scale"),
    )
    """Multiplies the difference between the prompt's logits and the negative prompt's. 1 or 0 turns it off."""

    formulas: Formulas = "llama.cpp"
    """The program whose rules apply where programs read an option differently.

    It is `llama.cpp` (the default), `koboldcpp` or `koboldai`.
    """

    @property
    def formula_rules(self) -> FormulaRules:
        """The rules that `formulas` selects."""
        return FORMULA_RULES[self.formulas]

    @property
    def guided(self) -> bool:
        """Whether classifier-free guidance is on."""
        return bool(self.negative_prompt) and self.guidance_scale != 1


class AdapterScale(ConfigModel):
    """One of the model's LoRA adapters, and the scale at which a request applies it."""

    id: int = Field(ge=0)
    scale: float = Field(default=1, ge=-1e4, le=1e4)


class Options(TruncationOptions, PenaltyOptions, SamplingOptions, OutputOptions):
    """All the options of a generation request: sampling, stopping, truncation, structured output and logprobs."""

    n: int = Field(default=1, ge=1, le=128, validation_alias=AliasChoices("n", "n_cmpl"))
    """The number of replies for each prompt. They share the prompt's prefill."""

    deterministic: bool = False
    """Run the request alone and without the prefix cache, so that not even rounding depends on other requests.

    This is slower.
    """

    json_schema: Annotated[dict[str, Any] | None, Accepts(Mapping[str, Any])] = Field(
        default=None, validation_alias=AliasChoices("json_schema", "guided_json")
    )
    """A JSON schema that the reply must obey. `{"type": "object"}` is JSON mode."""

    regex: str | None = Field(default=None, validation_alias=AliasChoices("regex", "guided_regex"))
    """A regular expression that the whole reply must match."""

    choices: tuple[str, ...] | None = Field(
        default=None, min_length=1, validation_alias=AliasChoices("choices", "guided_choice")
    )
    """A list of texts, of which the reply must be exactly one."""

    grammar: str | None = Field(
        default=None, validation_alias=AliasChoices("grammar", "guided_grammar", "grammar_string")
    )
    """A GBNF grammar that the reply must obey."""

    grammar_retain_state: bool = False
    """Continue in `grammar` from where the last reply under the same grammar was cut short."""

    prediction: Annotated[str | None, Accepts(str | Mapping[str, Any])] = None
    """Text that the reply is likely to repeat, such as a file to edit.

    It supplies draft tokens for speculative decoding, so it changes the speed and never the reply.
    """

    adapters: tuple[AdapterScale, ...] = Field(default=(), validation_alias=AliasChoices("adapters", "lora"))
    """The model's LoRA adapters to apply, each with an `id`, counted from 0, and a `scale`.

    By default all of them apply, at the scales that they were loaded with.
    """

    logprobs: int | None = Field(default=None, ge=0, le=100)
    """Report the log-probability of each reply token, with this many of the likeliest alternatives."""

    prompt_logprobs: int | None = Field(default=None, ge=0, le=100)
    """Report the log-probability of each prompt token, with this many of the likeliest alternatives.

    The whole prompt is then computed, even if it is cached.
    """

    @model_validator(mode="before")
    @classmethod
    def _one_spelling_each(cls, values: Any) -> Any:
        """Keep one spelling of each option, because clients send synonyms together."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        if isinstance(seed := values.get("sampler_seed"), int) and seed <= 0:
            values["sampler_seed"] = -1  # Under this name, 0 too asks for a new one.
        for name in {_names_by_spelling()[key] for key in values.keys() & _names_by_spelling().keys()}:
            spellings = Options.spellings()[name]
            sent = {one: values.pop(one) for one in spellings if values.get(one) is not None}
            if sent:
                chosen = _chosen_spelling(name, sent)
                values[chosen] = sent[chosen]
        return values

    @field_validator(*_SWITCHABLE, mode="before")
    @classmethod
    def _off_is_none(cls, value: Any) -> Any:
        return None if value is OFF else value

    @field_validator("prediction", mode="before")
    @classmethod
    def _text_or_openais_object(cls, value: Any) -> Any:
        match value:
            case {"content": [*parts]} if all(isinstance(part, dict) for part in parts):
                return "".join(str(part.get("text", "")) for part in parts)
            case {"content": content}:
                return content
        return value

    @model_validator(mode="after")
    def _one_constraint_at_most(self) -> Self:
        if len(names := self._constraints()) > 1:
            raise ValueError(f"{' and '.join(names)} cannot be enforced together; give one of them")
        return self

    def _constraints(self) -> list[str]:
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        return [name for name in given if name != "grammar" or self.grammar]

    def with_token_ids(self, encode: Callable[[str], list[int]]) -> Self:
        """Return these options, with each text in `logit_bias` replaced by the tokens that `encode` gives for it."""
        bias: defaultdict[int, float] = defaultdict(float)
        for key, value in self.logit_bias.items():
            for token in set(encode(key)) if isinstance(key, str) else [key]:
                bias[token] += value
        return self.model_copy(update={"logit_bias": dict(bias)}) if self.logit_bias else self

    def keywords(self) -> dict[str, Any]:
        """Return the keywords that set the same options again, with `OFF` for each that was turned off."""
        given = self.given(Options)
        return given | {name: OFF for name in _SWITCHABLE if name in given and given[name] is None}

    def over(self, defaults: "Options") -> "Options":
        """Return these options, with a model's `defaults` for those that are not set here.

        Stop strings add up. A constraint here, or a request for free text, replaces any constraint in the defaults.
        """
        under, own = defaults.given(Options), self.keywords()
        if not under:
            return self
        if self._constraints() or "json_schema" in own:
            under = {name: value for name, value in under.items() if name not in _CONSTRAINTS}
        elif not self.grammar:
            own.pop("grammar", None)
        if "stop" in under:
            own["stop"] = tuple(dict.fromkeys(defaults.stop + self.stop))
        return Options.from_keywords(
            under | {name: value for name, value in own.items() if value is not None}
        )


def _chosen_spelling(name: str, sent: dict[str, Any]) -> str:
    """Return the spelling that counts: the first that is not blank, or for `repeat_penalty` the largest."""
    if name == "repeat_penalty" and all(isinstance(value, int | float) for value in sent.values()):
        return max(sent, key=sent.__getitem__)  # KoboldCpp's rule: its clients leave the others at 1.
    return min(sent, key=lambda spelling: sent[spelling] in ("", [], ()))


@cache
def _names_by_spelling() -> dict[str, str]:
    """Map each spelling to its option's name, for the options that have several spellings."""
    return {
        one: name
        for name, spellings in Options.spellings().items()
        for one in spellings
        if len(spellings) > 1
    }
