"""Each vendor has its own field to turn thinking on or off, and clients send them to any chat route."""

import base64
from typing import Any, Literal

from pydantic import Field, field_validator

from corral.config.base import ConfigModel
from corral.config.chat import Effort, ThinkingOptions


class Reasoning(ConfigModel):
    """OpenAI's object, with OpenRouter's `max_tokens` and `enabled`."""

    effort: Effort | None = None
    max_tokens: int | None = Field(default=None, ge=-1)
    enabled: bool | None = None


class Thinking(ConfigModel):
    """Anthropic's object, which DeepSeek's API has too."""

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] = "auto"
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None
    """With `omitted`, a thinking block has no text, and its signature carries the thinking to the next turn."""


class ReasoningFields(ThinkingOptions):
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None

    @field_validator("thinking", mode="before", json_schema_input_type=Thinking | bool | None)
    @classmethod
    def _a_switch_or_an_object(cls, given: object) -> object:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given

    @property
    def thinking_options(self) -> dict[str, Any]:
        """As `ThinkingOptions`. A switch that is off wins over all else."""
        reasoning, thinking = self.reasoning, self.thinking
        switches = [self.enable_thinking, reasoning.enabled, thinking and thinking.type != "disabled"]
        budgets = [self.reasoning_budget, reasoning.max_tokens, thinking and thinking.budget_tokens]
        effort = self.reasoning_effort or reasoning.effort or ("medium" if reasoning.enabled else None)
        variables = {"enable_thinking": True} if True in switches and False not in switches else {}
        return {
            "reasoning_effort": "none" if False in switches else effort,
            "reasoning_budget": next((budget for budget in budgets if budget is not None), None),
            "chat_template_kwargs": variables | self.chat_template_kwargs,
        }


# MERGED: Reasoning in the opaque field that clients send back even if they drop the text. Encoded, not encrypted.


_PREFIX = "corral1."


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Nothing, if another service sealed it."""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode() if sealed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
