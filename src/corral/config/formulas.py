"""The rules that the `formulas` option selects, for the options that other programs read differently.

The engine reads only the fields of `FormulaRules`, and never asks which program a request imitates.
"""

from dataclasses import dataclass
from typing import Literal

Formulas = Literal["llama.cpp", "koboldcpp", "koboldai"]


@dataclass(frozen=True, kw_only=True)
class FormulaRules:
    """One program's reading of the sampling and truncation options. The defaults are llama.cpp's."""

    zero_repeat_last_n_means: int = 0
    """The `repeat_last_n` that replaces a value of 0: 0 is off, 1 is the last token, and -1 is all tokens."""
    repeat_slope_is_curve: bool = False
    """The repeat penalty rises from the oldest token to the newest, in place of one step at the middle."""
    presence_covers_recent_tokens: bool = False
    """`presence_penalty` covers the last `repeat_last_n` tokens of prompt and reply, in place of the reply."""
    zero_dry_last_n_means_all: bool = False
    """A `dry_penalty_last_n` of 0 covers all tokens, and does not turn DRY off."""
    tfs_keeps_one_more: bool = False
    """Tail-free sampling also keeps the token at which the curvature passes `tfs`."""
    max_candidates: int | None = None
    """Only this many of the likeliest tokens reach the first filter."""
    negative_prompt_repeats_prompt: bool = False
    """A line break and the whole prompt follow the negative prompt."""
    guidance_mixes_logprobs: bool = True
    """Classifier-free guidance mixes log-probabilities, and not raw logits."""
    truncates_exactly: bool = False
    """Without `n_keep` or `smart_context`, a long raw prompt loses only its excess, and not a large step."""
    max_reply_percent: int = 25
    """The largest share of the context that truncation frees for `max_tokens`.

    Many clients ask for far more tokens than a reply will have. Kobold's clients mean the number they send.
    """


FORMULA_RULES: dict[Formulas, FormulaRules] = {
    "llama.cpp": FormulaRules(),
    "koboldcpp": FormulaRules(
        zero_repeat_last_n_means=1,
        presence_covers_recent_tokens=True,
        zero_dry_last_n_means_all=True,
        max_candidates=3000,
        negative_prompt_repeats_prompt=True,
        guidance_mixes_logprobs=False,
        truncates_exactly=True,
        max_reply_percent=80,
    ),
    "koboldai": FormulaRules(
        zero_repeat_last_n_means=-1,
        repeat_slope_is_curve=True,
        zero_dry_last_n_means_all=True,
        tfs_keeps_one_more=True,
        truncates_exactly=True,
        max_reply_percent=80,
    ),
}
