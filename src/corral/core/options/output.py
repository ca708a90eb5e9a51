"""Options that end a reply and edit its text."""

from typing import Annotated

from pydantic import AliasChoices, Field, field_validator

from corral.config.base import ConfigModel
from corral.core import regex
from corral.core.options.values import Texts, absent_if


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
