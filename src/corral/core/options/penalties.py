"""Options that make some tokens less likely, or forbid them."""

import json
from typing import Annotated, Any

from pydantic import AliasChoices, Field, field_validator

from corral.config.base import ConfigModel
from corral.core.options.values import ZERO_IS_ONE, Penalty, Texts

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
