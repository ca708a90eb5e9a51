"""Every group of options as one, with those that constrain and score a reply."""

import json
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from corral.config.base import ConfigModel
from corral.config.values import ZERO_IS_ONE, Fraction, Penalty, Texts, absent_if
from corral.core import regex

# MERGED: Options for a prompt that outgrows the window.


class TruncationOptions(ConfigModel):
    truncate: bool | None = None
    """Cut the oldest part of too long a prompt, and say so in `warning`.

    Default: only with `n_keep`, `memory`, `max_context_length` or `smart_context`.
    """

    n_keep: int = Field(default=0, ge=-1, validation_alias=AliasChoices("n_keep", "num_keep"))
    """How many of a raw prompt's first tokens are never cut. -1: all."""

    memory: str = ""
    """Text that goes before a raw prompt, and stays when that is cut."""

    max_context_length: Annotated[int | None, absent_if(0, -1)] = Field(
        default=None,
        ge=2,
        validation_alias=AliasChoices("max_context_length", "truncation_length", "num_ctx"),
    )
    """A smaller window than the model's, for prompt and reply together."""

    smart_context: bool = Field(default=False, validation_alias=AliasChoices("smart_context", "smartcontext"))
    """Cut a story at the same place each turn, even if the client drops its start, so that the cache keeps matching."""

    @property
    def trims(self) -> bool:
        if self.truncate is not None:
            return self.truncate
        return bool(self.n_keep > 0 or self.memory or self.max_context_length or self.smart_context)


# MERGED: Options that make some tokens less likely, or forbid them.


FORBIDDING_BIAS = -1e30
"""JSON has no infinity."""
# Each is compared with the reply after every token.
_LONGEST_TEXT = 1000


class PenaltyOptions(ConfigModel):
    repeat_penalty: Annotated[float, ZERO_IS_ONE] = Field(
        default=1.0,
        ge=0.01,
        le=100,
        validation_alias=AliasChoices("repeat_penalty", "repetition_penalty", "rep_pen"),
    )
    """Divides the positive logits, and multiplies the negative ones, of recent tokens. 1 or 0: off."""

    repeat_last_n: int = Field(
        default=64,
        ge=-1,
        validation_alias=AliasChoices("repeat_last_n", "rep_pen_range", "repetition_penalty_range"),
    )
    """How many tokens of prompt and reply `repeat_penalty` looks back on. -1: all."""

    repeat_slope: float = Field(
        default=1.0, ge=0, le=100, validation_alias=AliasChoices("repeat_slope", "rep_pen_slope")
    )
    """The share of `repeat_penalty` for tokens only in the older half of those. 1 or more, or 0: all of it."""

    frequency_penalty: Penalty = 0.0
    """Subtracted from a token's logit once for each time that the reply holds it."""

    presence_penalty: Penalty = 0.0
    """Subtracted from the logit of each token that the reply holds."""

    dry_multiplier: float = Field(default=0.0, ge=0, le=100)
    """DRY: subtracted from the logit of a token that would extend a repeat of earlier text. 0: off."""

    dry_base: float = Field(default=1.75, ge=0, le=100)
    """DRY's penalty grows by this factor with each further token of the repeat. Below 1: off."""

    dry_allowed_length: int = Field(default=2, ge=0, le=1000)
    """The longest repeat, in tokens, that DRY leaves alone."""

    dry_penalty_last_n: int = Field(default=-1, ge=-1)
    """How many tokens of prompt and reply DRY looks back on. -1: all. 0: off, or all in Kobold's `formulas`."""

    dry_sequence_breakers: tuple[str, ...] = Field(default=("\n", ":", '"', "*"), max_length=64)
    """Texts at which a repeat ends for DRY. Default: line break, colon, quotation mark and asterisk."""

    logit_bias: dict[int, float] = Field(default_factory=dict)
    """Token ids, and what to add to their logits: a map or a list of pairs. `false` forbids the token."""

    custom_token_bans: tuple[int, ...] = ()
    """The ids of tokens that are never picked: a list, or text with commas."""

    banned_strings: Texts = Field(
        default=(), max_length=768, validation_alias=AliasChoices("banned_tokens", "banned_strings")
    )
    """Words and phrases that the reply never holds, in any case. On a match it goes back and picks again."""

    @field_validator("banned_strings", "dry_sequence_breakers")
    @classmethod
    def _each_is_short(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        if any(len(text) > _LONGEST_TEXT for text in texts):
            raise ValueError(f"an entry is longer than {_LONGEST_TEXT} characters; give a part of it")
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
            value = {str(token): bias for token, bias in value}
        if isinstance(value, dict):
            return {token: FORBIDDING_BIAS if bias is False else bias for token, bias in value.items()}
        return value

    @field_validator("custom_token_bans", mode="before")
    @classmethod
    def _a_list_or_commas(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value


# MERGED: Options that end a reply and edit its text.


class OutputOptions(ConfigModel):
    max_tokens: Annotated[int | None, absent_if(-1, -2)] = Field(
        default=None,
        ge=0,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_tokens", "n_predict", "num_predict", "max_new_tokens", "max_length"
        ),
    )
    """The most tokens in a reply. Absent or -1: its model file's limit, or else until the window is full."""

    min_tokens: int = Field(default=0, ge=0, validation_alias=AliasChoices("min_tokens", "min_length"))
    """Pick no token that ends the reply before it has this many."""

    ignore_eos: bool = Field(
        default=False, validation_alias=AliasChoices("ignore_eos", "ban_eos_token", "use_default_badwordsids")
    )
    """Never pick a token that ends the reply."""

    bypass_eos: bool = False
    """Let the model pick such a token, and carry on after it."""

    stop: Texts = Field(
        default=(),
        max_length=1024,  # Each is looked for after every token, while other requests wait.
        validation_alias=AliasChoices(
            "stop", "stop_sequence", "stop_sequences", "stopping_strings", "stopwords"
        ),
    )
    """A string, or several, that end the reply and are left out of it."""

    stop_token_ids: tuple[int, ...] = Field(default=(), max_length=1024)
    """Tokens that end the reply and are left out of it, except where a constraint holds."""

    trim_stop: bool = True
    """Off: the reply includes the stop string, or the token of `stop_token_ids`, that ended it."""

    render_special: bool = False
    """Write the names of control tokens in the reply, instead of leaving them out."""

    reply_prefix: str = Field(default="", max_length=10_000)
    """Text to put before the reply. The model does not see it."""

    echo: bool = False
    """Put the prompt before the reply; for a conversation, as its template renders it."""

    cutstrings: Texts = Field(default=(), max_length=256)
    """RE2 patterns whose matches are deleted from the reply. A stream then gives its text at the end."""

    extract_regex: Texts = Field(default=(), max_length=256)
    """RE2 patterns whose first matches, joined, replace the reply if there are any. A stream waits as above."""

    trimspace: Texts = Field(
        default=(), max_length=256, validation_alias=AliasChoices("trimspace", "trimstrings")
    )
    """Texts to remove from the reply's start. After each, white space is stripped from both ends."""

    trimsuffix: Texts = Field(default=(), max_length=256)
    """The same for the reply's end."""

    @field_validator("cutstrings", "extract_regex")
    @classmethod
    def _patterns_compile(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in given:
            regex.compile_regex(pattern)
        return given


# MERGED: The samplers' names and their order, from KoboldCpp's ids or llama-server's names and letters.


Stage = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "top_a", "tfs", "typical_p", "top_p", "min_p", "xtc", "temperature"
]  # fmt: skip
USUAL_ORDER: tuple[Stage, ...] = get_args(Stage)
KOBOLD_ORDER = (6, 0, 1, 3, 4, 2, 5)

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


# MERGED: Options that narrow and reshape the choice of each token.


class SamplingOptions(ConfigModel):
    seed: Annotated[int | None, absent_if(-1)] = Field(
        default=None, validation_alias=AliasChoices("seed", "sampler_seed")
    )
    """Makes the draws repeatable. Absent or -1: a new seed for each request."""

    temperature: float = Field(default=0.8, ge=0)
    """Divides the logits before the draw. 0 always picks the likeliest token."""

    top_k: int = Field(default=40, ge=-1)
    """Keep this many of the likeliest tokens. 0 or -1: all."""

    top_a: float = Field(default=0.0, ge=0)
    """Drop tokens less likely than this times the square of the highest probability. 0: off."""

    tfs: Annotated[Fraction, ZERO_IS_ONE] = Field(
        default=1.0, validation_alias=AliasChoices("tfs", "tfs_z", "tfz")
    )
    """Tail-free sampling: drop the flat tail that follows this share of the probabilities' curvature. 1 or 0: off."""

    typical_p: Annotated[Fraction, ZERO_IS_ONE] = Field(
        default=1.0, validation_alias=AliasChoices("typical_p", "typical")
    )
    """Keep the tokens nearest to the expected surprise, up to this probability. 1 or 0: off."""

    top_p: Fraction = 0.95
    """Keep the likeliest tokens, up to this probability. 1: off."""

    min_p: Fraction = 0.05
    """Drop tokens less likely than this fraction of the likeliest. 0: off."""

    top_n_sigma: float = Field(default=0.0, validation_alias=AliasChoices("top_n_sigma", "nsigma"))
    """Drop tokens whose logit is more than this many standard deviations below the highest. 0 or less: off."""

    xtc_probability: Fraction = 0.0
    """The chance, at each token, that XTC drops all but the least likely of those above `xtc_threshold`. 0: off."""

    xtc_threshold: Fraction = 0.1
    """The probability from which XTC counts a token as a top choice. Above 0.5: off."""

    dynatemp_range: float = Field(default=0.0, ge=0, le=100)
    """Lower the temperature by up to this where the model is sure, and raise it where it is not. 0: off."""

    dynatemp_exponent: float = Field(default=1.0, ge=0, le=100)
    """The power of the relative entropy that sets the dynamic temperature."""

    smoothing_factor: float = Field(default=0.0, ge=0, le=100)
    """After temperature, bend the logits into a parabola: near rivals gain and the tail loses. 0: off."""

    smoothing_curve: float = Field(default=1.0, ge=0, le=100)
    """Above 1, adds a cubic term to the smoothing, which lowers the tail further."""

    adaptive_target: float = Field(default=-1.0, le=1)
    """Adaptive-p, the last sampler: favour tokens whose probability is near this, on average. 0 or less: off."""

    adaptive_decay: float = Field(default=0.9, ge=0, le=0.99)
    """The weight of the past in adaptive-p's average."""

    mirostat: int = Field(default=0, ge=0, le=2, validation_alias=AliasChoices("mirostat", "mirostat_mode"))
    """Version 1 or 2 holds the surprise near `mirostat_tau`. Only penalties, DRY and temperature then apply. 0: off."""

    mirostat_tau: float = Field(default=5.0, ge=0, le=100)
    """The surprise that mirostat aims at, in bits a token."""

    mirostat_eta: float = Field(default=0.1, ge=0, le=100)
    """How fast mirostat corrects itself."""

    samplers: Annotated[tuple[Stage, ...], BeforeValidator(sampler_stages)] = Field(
        default=USUAL_ORDER, validation_alias=AliasChoices("samplers", "sampler_order")
    )
    """The samplers' order, as llama-server's names or KoboldCpp's ids. One that is left out is not applied."""

    negative_prompt: str = ""
    """Raw text whose continuation the reply is steered away from, by `guidance_scale`. It doubles the work."""

    guidance_scale: Annotated[float, ZERO_IS_ONE] = Field(
        default=1.0,
        ge=0,
        le=100,
        validation_alias=AliasChoices("guidance_scale", "negative_prompt_scale", "cfg_scale"),
    )
    """Multiplies the difference between the prompt's logits and the negative prompt's. 1 or 0: off."""

    formulas: Literal["llama.cpp", "koboldcpp", "koboldai"] = "llama.cpp"
    """Whose rules hold where programs read one option differently: `llama.cpp` (default), `koboldcpp` or `koboldai`."""

    @property
    def guided(self) -> bool:
        return bool(self.negative_prompt) and self.guidance_scale != 1


_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")


class AdapterScale(ConfigModel):
    id: int = Field(ge=0)
    scale: float = Field(default=1, ge=-1e4, le=1e4)


class Options(TruncationOptions, PenaltyOptions, SamplingOptions, OutputOptions):
    n: int = Field(default=1, ge=1, le=128, validation_alias=AliasChoices("n", "n_cmpl"))
    """Replies for each prompt. They share the prompt's computation."""

    deterministic: bool = False
    """Run alone and without reuse, so that not even rounding depends on other requests. Slower."""

    json_schema: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("json_schema", "guided_json")
    )
    """A JSON schema that the reply must obey. `{"type": "object"}` is JSON mode."""

    regex: str | None = Field(default=None, validation_alias=AliasChoices("regex", "guided_regex"))
    """A regular expression that the whole reply must match."""

    choices: tuple[str, ...] | None = Field(
        default=None, min_length=1, validation_alias=AliasChoices("choices", "guided_choice")
    )
    """Texts of which the reply must be one."""

    grammar: str | None = Field(
        default=None, validation_alias=AliasChoices("grammar", "guided_grammar", "grammar_string")
    )
    """A GBNF grammar that the reply must obey."""

    grammar_retain_state: bool = False
    """Go on in `grammar` from where the last reply under it was cut short."""

    prediction: str | None = None
    """Text that the reply is likely to repeat, such as a file to edit. It changes the speed, never the reply."""

    adapters: tuple[AdapterScale, ...] = Field(default=(), validation_alias=AliasChoices("adapters", "lora"))
    """An `id` and a `scale` for each of the model's adapters to apply, counted from 0. Default: all, as loaded."""

    logprobs: int | None = Field(default=None, ge=0, le=100)
    """Report each reply token's log-probability, with this many of the likeliest alternatives."""

    prompt_logprobs: int | None = Field(default=None, ge=0, le=100)
    """The same for the prompt's tokens, all of which are then computed."""

    @model_validator(mode="before")
    @classmethod
    def _one_spelling_each(cls, values: Any) -> Any:
        """Clients send synonyms together. The first that is not blank counts."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        if isinstance(seed := values.get("sampler_seed"), int) and seed <= 0:
            del values["sampler_seed"]  # Under this name, 0 too asks for a new one.
        for name in {_names()[key] for key in values.keys() & _names().keys()}:
            spellings = Options.spellings()[name]
            sent = {one: values.pop(one) for one in spellings if values.get(one) is not None}
            if sent:
                chosen = _chosen(name, sent)
                values[chosen] = sent[chosen]
        return values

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

    def over(self, defaults: "Options") -> "Options":
        """With a model's `defaults` for what is not set here. Stop strings add up; a constraint here wins."""
        under, own = defaults.given(Options), self.given(Options)
        if not under:
            return self
        if self._constraints():
            under = {name: value for name, value in under.items() if name not in _CONSTRAINTS}
        elif not self.grammar:
            own.pop("grammar", None)
        if "stop" in under:
            own["stop"] = tuple(dict.fromkeys(defaults.stop + self.stop))
        return Options.from_keywords(
            under | {name: value for name, value in own.items() if value is not None}
        )


def _chosen(name: str, sent: dict[str, Any]) -> str:
    if name == "repeat_penalty" and all(isinstance(value, int | float) for value in sent.values()):
        return max(sent, key=sent.__getitem__)  # KoboldCpp's rule: its clients leave the others at 1.
    return min(sent, key=lambda spelling: sent[spelling] in ("", [], ()))


@cache
def _names() -> dict[str, str]:
    """By each spelling of the options that have several."""
    return {
        one: name
        for name, spellings in Options.spellings().items()
        for one in spellings
        if len(spellings) > 1
    }
