"""United's generation settings as options. Its forks differ, so a setting that one lacks counts as off."""

from typing import Any

from corral.core.errors import InvalidRequestError

_SAMPLERS = ("top_p", "top_k", "top_a", "tfs", "typical", "rep_pen", "rep_pen_slope", "rep_pen_range")
_PENALTY, _CUTOFFS = 6, (7, 8)
_ADVENTURE_STOPS = ("> You", "You:", "\n\n You", "\n\nYou", ". You")


def samplers(gen_settings: Any, state: Any) -> dict[str, Any]:
    """`state` is United's `koboldai_vars`."""
    for holder, name in (
        (gen_settings, "eps_cutoff"),
        (gen_settings, "eta_cutoff"),
        (state, "use_alt_rep_pen"),
    ):
        if getattr(holder, name, False):
            raise InvalidRequestError(
                f"{name} is not supported by Corral. Turn it off in the sampler settings."
            )
    order = [sampler for sampler in gen_settings.sampler_order if sampler not in _CUTOFFS]
    return {name: getattr(gen_settings, name) for name in _SAMPLERS} | {
        "formulas": "koboldai",
        "temperature": gen_settings.temp,
        "min_p": 0,
        # Presets from before the penalty had an id apply it first.
        "sampler_order": order if _PENALTY in order else [_PENALTY, *order],
        "ignore_eos": getattr(state, "use_default_badwordsids", False),
    }


def stops(state: Any, single_line: bool) -> dict[str, Any]:
    """What United's own stoppers watch for. They leave it in the reply, and United trims it later."""
    texts = [*(getattr(state, "stop_sequence", None) or ())]
    if single_line or getattr(state, "singleline", False):
        texts.append("\n")
    if getattr(state, "chatmode", False):
        texts.append(f"{state.chatname}:")
    if getattr(state, "adventure", False):
        texts += _ADVENTURE_STOPS
    return {"stop": [text for text in texts if text], "trim_stop": False}
