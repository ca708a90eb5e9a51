"""The flags and variables that point each coding agent at a server. docs/agents.md gives their reasons.

None of the user's files is written. A key is never an argument, since other users can read a command line.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from corral.core.errors import InvalidRequestError

_KEY_VARIABLE = "CORRAL_AGENT_KEY"
_MAX_REPLY_TOKENS = 8192
_CLAUDE_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")


@dataclass(frozen=True)
class Target:
    """The model that an agent is to use."""

    url: str
    key: str
    model: str
    context: int
    sees: bool
    scratch: Path
    """A private folder that lasts as long as the agent runs."""


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    variables: dict[str, str]


@dataclass(frozen=True)
class Agent:
    package: str
    """The npm package that installs it."""
    invoke: Callable[[Target], Invocation]


def _claude(target: Target) -> Invocation:
    models = ["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
    models += [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS", "FABLE")]
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        **dict.fromkeys(models, target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "ENABLE_TOOL_SEARCH": "false",
        # These would send the requests to a cloud, or the user's own key to this server.
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in _CLAUDE_CLOUDS},
        "ANTHROPIC_API_KEY": "",
    }
    # The `env` of the user's settings.json wins over the real environment, but not over --settings.
    settings = target.scratch / "settings.json"
    settings.write_text(json.dumps({"env": variables, "permissions": {"deny": ["WebSearch"]}}))
    return Invocation(["--settings", str(settings)], variables)


def _codex(target: Target) -> Invocation:
    config = {
        "model": target.model,
        "model_provider": "corral",
        "model_context_window": target.context,
        "web_search": "disabled",
        "model_providers.corral.name": "Corral",
        "model_providers.corral.base_url": f"{target.url}/v1",
        "model_providers.corral.env_key": _KEY_VARIABLE,
    }
    # Each value is read as TOML, in which JSON's strings and numbers mean the same.
    pairs = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in config.items()]
    return Invocation([word for pair in pairs for word in ("-c", pair)], {_KEY_VARIABLE: target.key})


def _opencode(target: Target) -> Invocation:
    model = {
        "limit": {"context": target.context, "output": min(_MAX_REPLY_TOKENS, target.context // 4)},
        "modalities": {"input": ["text", "image"] if target.sees else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Corral",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key},
        "models": {target.model: model},
    }
    try:
        config = dict(json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}"))
        config["provider"] = {**config.get("provider", {}), "corral": provider}
    except (ValueError, TypeError):
        raise InvalidRequestError(
            "OPENCODE_CONFIG_CONTENT is not a JSON object. Correct it, or unset it."
        ) from None
    config |= dict.fromkeys(("model", "small_model"), f"corral/{target.model}")
    return Invocation([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
