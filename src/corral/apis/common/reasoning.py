"""The request fields that control reasoning, and the opaque form in which reasoning returns in a later turn."""

import base64
from typing import Any, Literal

from pydantic import Field, field_validator

from corral.config.base import ConfigModel
from corral.config.chat import Effort, ReasoningOptions

_PREFIX = "corral1."
"""Marks the opaque reasoning that Corral encoded."""


class Reasoning(ConfigModel):
    """OpenAI's `reasoning` object, with OpenRouter's `max_tokens` and `enabled`."""

    effort: Effort | None = None
    max_tokens: int | None = Field(default=None, ge=-1)
    enabled: bool | None = None


class Thinking(ConfigModel):
    """Anthropic's `thinking` object, which DeepSeek's API has too."""

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] = "auto"
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None
    """With `omitted`, a thinking block has no text, and its signature carries the reasoning to the next turn."""


class ReasoningFields(ReasoningOptions):
    """Each vendor's fields for turning reasoning on or off. Clients send any of them to any chat route."""

    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None

    @field_validator("thinking", mode="before", json_schema_input_type=Thinking | bool | None)
    @classmethod
    def _accept_boolean(cls, given: object) -> object:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given

    @property
    def reasoning_options(self) -> dict[str, Any]:
        """The fields combined as keywords of `ReasoningOptions`. A switch that is off overrides everything else."""
        reasoning, thinking = self.reasoning, self.thinking
        switches = [self.enable_thinking, reasoning.enabled]
        budgets = [self.reasoning_budget, reasoning.max_tokens]
        if thinking:
            switches.append(thinking.type != "disabled")
            budgets.append(thinking.budget_tokens)
        effort = self.reasoning_effort or reasoning.effort or ("medium" if reasoning.enabled else None)
        variables = {"enable_thinking": True} if True in switches and False not in switches else {}
        return {
            "reasoning_effort": "none" if False in switches else effort,
            "reasoning_budget": next((budget for budget in budgets if budget is not None), None),
            "chat_template_kwargs": variables | self.chat_template_kwargs,
        }


def encode_reasoning(reasoning: str) -> str:
    """Encode reasoning for the opaque field that clients send back even if they drop the text.

    The result is not encrypted.
    """
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(encoded: str) -> str:
    """Decode the result of `encode_reasoning`. Another service's value gives an empty string."""
    try:
        return base64.b64decode(encoded.removeprefix(_PREFIX)).decode() if encoded.startswith(_PREFIX) else ""
    except ValueError:
        return ""
