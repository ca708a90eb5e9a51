"""Options that narrow and reshape the choice of each token."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from corral.config.base import ConfigModel
from corral.core.options.order import USUAL_ORDER, Stage, sampler_stages
from corral.core.options.values import ZERO_IS_ONE, Fraction, absent_if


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
