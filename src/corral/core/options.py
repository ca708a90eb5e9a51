"""What a request may ask of generation."""

from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from corral.core.declared import Declared

Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-100, le=100)]


class Options(Declared):
    max_tokens: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    """The most tokens in a reply. Absent or -1: until the model stops or the window is full."""

    n: int = Field(default=1, ge=1, le=128)
    """Replies for each prompt. They share the prompt's computation."""

    stop: tuple[str, ...] = ()
    """A string, or several, that end the reply and are left out of it."""

    ignore_eos: bool = False
    """Never pick a token that ends the reply."""

    temperature: float = Field(default=0.8, ge=0)
    """Divides the logits before the draw. 0 always picks the likeliest token."""

    top_k: int = Field(default=40, ge=-1)
    """Keep this many of the likeliest tokens. 0 or -1: all."""

    typical_p: Fraction = 1.0
    """Keep the tokens nearest to the expected surprise, up to this probability. 1: off."""

    top_p: Fraction = 0.95
    """Keep the likeliest tokens, up to this probability. 1: off."""

    min_p: Fraction = 0.05
    """Drop tokens less likely than this fraction of the likeliest. 0: off."""

    repeat_penalty: float = Field(
        default=1.0, ge=0.01, le=100, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    """Divides the positive logits, and multiplies the negative ones, of recent tokens. 1: off."""

    repeat_last_n: int = Field(default=64, ge=-1)
    """How many tokens of prompt and reply `repeat_penalty` looks back on. -1: all."""

    frequency_penalty: Penalty = 0.0
    """Subtracted from a token's logit once for each time that the reply holds it."""

    presence_penalty: Penalty = 0.0
    """Subtracted from the logit of each token that the reply holds."""

    logit_bias: dict[int, float] = Field(default_factory=dict)
    """Token ids, and what to add to their logits."""

    seed: int | None = None
    """Makes the draws repeatable. Absent or -1: a new seed for each request."""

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

    grammar: str | None = Field(default=None, validation_alias=AliasChoices("grammar", "guided_grammar"))
    """A GBNF grammar that the reply must obey."""

    prediction: str | None = None
    """Text that the reply is likely to repeat, such as a file to edit. It changes the speed, never the reply."""

    logprobs: int | None = Field(default=None, ge=0, le=100)
    """Report each reply token's log-probability, with this many of the likeliest alternatives."""

    prompt_logprobs: int | None = Field(default=None, ge=0, le=100)
    """The same for the prompt's tokens, all of which are then computed."""

    @field_validator("max_tokens", "seed", mode="before")
    @classmethod
    def _minus_one_is_absent(cls, value: Any) -> Any:
        return None if value == -1 else value

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_several(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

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
        given = {"json_schema": self.json_schema, "regex": self.regex, "choices": self.choices}
        names = [
            name for name, value in (given | {"grammar": self.grammar or None}).items() if value is not None
        ]
        if len(names) > 1:
            raise ValueError(f"{' and '.join(names)} cannot be enforced together; give one of them")
        return self
