"""Every group of options as one, with those that constrain and score a reply."""

from functools import cache
from typing import Any, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from corral.config.base import ConfigModel
from corral.core.options.output import OutputOptions
from corral.core.options.penalties import PenaltyOptions
from corral.core.options.sampling import SamplingOptions
from corral.core.options.stories import TruncationOptions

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
