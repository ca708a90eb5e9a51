"""How the settings stretch a model's rotary positions."""

import math
from collections.abc import Callable

import llama_cpp

from corral.core.settings import Settings

_SCALINGS = {
    "none": llama_cpp.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": llama_cpp.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN,
}
_AS_GIVEN = (
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
)
_USUAL_BASES = (10_000, 500_000)
_SHORTEST_STRETCHED = 2048


def rope_params(
    settings: Settings, trained_context: int, own: Callable[[str], str | None]
) -> dict[str, float]:
    """The context's parameters that differ from the model's. `own` reads its keys under `rope.`."""
    chosen = {name: value for name in _AS_GIVEN if (value := getattr(settings, name)) is not None}
    scaling = settings.rope_scaling
    if not scaling and settings.rope_freq_scale and own("scaling.type") == "none":
        scaling = "linear"  # Or libllama would drop the scale.
    if scaling:
        chosen["rope_scaling_type"] = _SCALINGS[scaling]
    if settings.auto_rope and not chosen and (base := _raised_base(settings.context, trained_context, own)):
        chosen["rope_freq_base"] = base
    return chosen


def _raised_base(context: int | None, trained: int, own: Callable[[str], str | None]) -> float | None:
    """KoboldCpp's rule, for a model that its makers have not stretched already."""
    base, factor = float(own("freq_base") or 10_000), float(own("scaling.factor") or own("scale_linear") or 1)
    plain = base in _USUAL_BASES and factor in (0, 1) and own("scaling.type") != "yarn"
    if not (plain and context and context > max(trained, _SHORTEST_STRETCHED) and trained > math.tau):
        return None
    return math.pow(base, math.log(context / math.tau) / math.log(trained / math.tau))


def stretched_context(settings: Settings, trained_context: int, own: Callable[[str], str | None]) -> int:
    """The window that the model is fit for, once its positions are scaled."""
    if not settings.rope_freq_scale:
        return trained_context
    original = settings.yarn_orig_ctx or int(own("scaling.original_context_length") or trained_context)
    return int(original / min(settings.rope_freq_scale, 1))
