"""Translates a request's reasoning options into the variables that its chat template takes.

Templates agree on neither the variable that turns reasoning off nor the names of efforts, so both are found by
rendering one small chat with each candidate.
"""

import re
from collections.abc import Callable
from typing import Any, get_args

from corral.chat.reasoning import ReasoningFormat, ReasoningPhase
from corral.config.chat import EFFORT_VARIABLES, Effort, ReasoningOptions
from corral.core.errors import InvalidRequestError

Variables = dict[str, Any]

# These are the variables for on and for off, in the order in which they are tried. Every template gets the first.
_SWITCHES: list[tuple[Variables, Variables]] = [
    ({"enable_thinking": True}, {"enable_thinking": False}),
    ({"thinking": True}, {"thinking": False}),
    ({}, {"thinking_mode": "disabled"}),
    ({}, {"disable_reasoning": True}),
    ({}, {"thinking_budget": 0}),
]
_EFFORTS = [effort for effort in get_args(Effort) if effort != "none"]
_USUAL_EFFORTS = ["low", "medium", "high"]
_NAMES_FOR_OFF = ("none", "no_think", "off", "disabled")
_UNKNOWN_EFFORT = "probe_effort"
# An effort that the template cannot tell the model becomes a token budget. Higher efforts have no limit.
_BUDGET_BY_EFFORT = {"minimal": 256, "low": 1024, "medium": 4096}


class ReasoningControls:
    """The switch and the efforts that one template takes. `render` renders a small chat with the given variables."""

    def __init__(
        self, render: Callable[[Variables], str], reasoning_format: ReasoningFormat | None = None
    ) -> None:
        self._render_chat, self._format = render, reasoning_format
        self._on, self._off = self._find_switch()
        self.efforts = self._find_efforts()
        """For each effort of a request that the template can tell the model, the nearest one that it takes."""
        self._default_effort, self._effort_when_off = self._find_implied_efforts()

    def variables(self, options: ReasoningOptions) -> Variables:
        """Return the template's variables for a request, with the request's own. Reasoning is on by default."""
        given = options.chat_template_kwargs
        history = _history_variables(keep_reasoning=given.get("preserve_reasoning", True))
        if options.wants_reasoning is False:
            return history | given | self._off | _effort_variables(self._effort_when_off)
        effort = self.efforts.get(options.reasoning_effort or "", self._default_effort)
        return history | self._on | _effort_variables(given.get("reasoning_effort", effort)) | given

    def budget_tokens(self, options: ReasoningOptions) -> int | None:
        """Return the most tokens that a reply may reason for, or None for no limit."""
        if options.wants_reasoning is False:
            return 0
        if options.reasoning_budget is not None:
            return None if options.reasoning_budget < 0 else options.reasoning_budget
        effort = options.reasoning_effort or ""
        return None if effort in self.efforts else _BUDGET_BY_EFFORT.get(effort)

    def _render(self, variables: Variables) -> str:
        """Render the small chat. The result is empty if the template refuses the variables."""
        try:
            return self._render_chat(variables)
        except InvalidRequestError:
            return ""

    def _prompt_with(self, effort: str | None) -> str:
        return self._render(self._on | _effort_variables(effort))

    def _find_switch(self) -> tuple[Variables, Variables]:
        """Return the variables for on and for off: the usual ones, and the first that change the prompt."""
        usual_on, usual_off = _SWITCHES[0]
        for on, off in _SWITCHES:
            prompt_on, prompt_off = self._render(usual_on | on), self._render(usual_off | off)
            if prompt_on and prompt_off and prompt_on != prompt_off:
                return usual_on | on, usual_off | off
        return usual_on, usual_off

    def _find_efforts(self) -> dict[str, str]:
        """Map each effort to the nearest that the template takes, which shows in how it treats an unknown one."""
        fallback = self._prompt_with(_UNKNOWN_EFFORT)
        if _UNKNOWN_EFFORT in fallback:  # It prints any word, so only those that every model knows are safe.
            return {effort: _nearest(effort, _USUAL_EFFORTS) for effort in _EFFORTS}
        prompts = {effort: self._prompt_with(effort) for effort in _EFFORTS}
        taken = [effort for effort, prompt in prompts.items() if prompt not in ("", fallback)]
        if not taken:
            return {}
        # A template that does not refuse an unknown effort has a default. Unless its prompt names that default, it may
        # stand for any of the usual efforts, and so must not be traded for a neighbor.
        named = [
            effort
            for effort in _EFFORTS
            if _mentions(fallback, effort) > _mentions(prompts[taken[0]], effort)
        ]
        taken += named
        scale = taken + _USUAL_EFFORTS if fallback and not named else taken
        return {effort: nearest for effort in _EFFORTS if (nearest := _nearest(effort, scale)) in taken}

    def _find_implied_efforts(self) -> tuple[str | None, str | None]:
        """Return the efforts to pass when a request gives none, and when it turns reasoning off.

        Some templates have no switch but the effort, and some of those are off by default.
        """
        default, fallback = self._prompt_with(None), self._prompt_with(_UNKNOWN_EFFORT)
        middle, lowest = self.efforts.get("medium"), self.efforts.get("minimal")
        for name in () if _UNKNOWN_EFFORT in fallback else _NAMES_FOR_OFF:
            if (prompt := self._prompt_with(name)) not in ("", fallback):
                return (middle if prompt == default else None), name
        if self._format and self._format.phase_after(default) is ReasoningPhase.AFTER:
            return middle, None
        has_switch = self._render(self._off) != default
        return None, (None if has_switch else lowest)


def _nearest(effort: str, scale: list[str]) -> str:
    """Return the effort on `scale` that is nearest to `effort`. Of two that are as near, the higher one wins."""
    rank = _EFFORTS.index
    return min(scale, key=lambda other: (abs(rank(other) - rank(effort)), -rank(other)))


def _mentions(prompt: str, word: str) -> int:
    return len(re.findall(rf"\b{word}\b", prompt, re.IGNORECASE))


def _effort_variables(effort: object) -> Variables:
    return {} if effort is None else dict.fromkeys(EFFORT_VARIABLES, effort)


def _history_variables(*, keep_reasoning: bool) -> Variables:
    """Return the variables that keep the reasoning of earlier turns in the prompt, and so in the prefix cache."""
    drops = dict.fromkeys(
        ("clear_thinking", "truncate_history_thinking", "drop_thinking"), not keep_reasoning
    )
    return {"preserve_reasoning": keep_reasoning, "preserve_thinking": keep_reasoning} | drops
