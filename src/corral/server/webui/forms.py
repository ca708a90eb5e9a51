"""The web page's forms, derived from the declarations of options and settings."""

from collections.abc import Collection
from functools import cache

from pydantic import ValidationError

from corral.apis.common.encoding import Json
from corral.config.base import ConfigModel
from corral.config.chat import ReasoningOptions
from corral.config.model import GROUPS
from corral.config.options import Options, OutputOptions, PenaltyOptions, SamplingOptions, TruncationOptions
from corral.server.routes.admin import OPEN_SETTINGS
from corral.server.webui.labels import label_of

# The page shows one reply, as text alone.
_UNSHOWN_OPTIONS = {"n", "echo", "logprobs", "prompt_logprobs"}
_COMMON_OPTIONS = ("memory", "temperature", "max_tokens", "reasoning_effort", "repeat_penalty", "stop")
# This replaces the declared help, for someone who has never heard of a logit.
_PLAIN_HELP = {
    "memory": "Facts that the model always sees before the story, however long that grows.",
    "temperature": "Higher is more inventive, and lower is more predictable. 0 always takes the likeliest word.",
    "max_tokens": "In tokens, each of which is about three quarters of a word.",
    "reasoning_effort": "How long the model thinks before it answers.",
    "repeat_penalty": "Above 1, the model repeats itself less. Try 1.1.",
    "stop": "The reply ends just before any of these texts. Write one on each line.",
    "truncate": "When the text outgrows the context, the model stops seeing its oldest part. Off refuses the text.",
}
_OPTION_GROUPS: dict[str, type[ConfigModel]] = {
    "Long texts": TruncationOptions,
    "Sampling": SamplingOptions,
    "Penalties": PenaltyOptions,
    "Output": OutputOptions,
    "Thinking": ReasoningOptions,
    "Constraints and more": Options,
}
# What a conversation must have for an option to apply: a raw prompt, a chat template, thinking, or LoRA adapters.
_NEEDS = {
    "memory": "story",
    "n_keep": "story",
    "smart_context": "story",
    "chat_template_kwargs": "chat",
    "reasoning_effort": "thinking",
    "reasoning_budget": "thinking",
    "adapters": "adapters",
}
# Other programs write these for "off" or "no limit", so some fields take them although they are out of range.
_SENTINELS = (-2, -1, 0)


@cache
def forms() -> Json:
    """Derive the page's forms from the declarations of options and settings."""
    settings = [_group(title, _fields(group), OPEN_SETTINGS) for title, group in GROUPS.items()]
    return {"options": _option_groups(), "settings": [group for group in settings if group["fields"]]}


def _option_groups() -> list[Json]:
    """Group the options, with the common ones first. Each is in the first group that has it."""
    fields = _fields(Options) | _fields(ReasoningOptions)
    groups: list[Json] = [{"title": "Common", "fields": [fields[name] for name in _COMMON_OPTIONS]}]
    left = fields.keys() - _UNSHOWN_OPTIONS - set(_COMMON_OPTIONS)
    for title, part in _OPTION_GROUPS.items():
        groups.append(_group(title, fields, left & part.model_fields.keys()))
        left -= part.model_fields.keys()
    return groups


def _group(title: str, fields: dict[str, Json], names: Collection[str]) -> Json:
    return {"title": title, "fields": [field for name, field in fields.items() if name in names]}


def _fields(group: type[ConfigModel]) -> dict[str, Json]:
    schemas = group.model_json_schema(by_alias=False)["properties"]
    return {name: _field(group, name, schema) for name, schema in schemas.items()}


def _field(group: type[ConfigModel], name: str, schema: Json) -> Json:
    """Describe one input of a form. A value that can have several types is typed in as text."""
    kinds = [kind for kind in schema.get("anyOf", [schema]) if kind.get("type") != "null"]
    kind = kinds[0] if len(kinds) == 1 else {}
    least = kind.get("minimum", schema.get("ge"))
    below = [] if least is None else [value for value in _SENTINELS if value < least]
    return {
        "name": name,
        "label": label_of(name),
        "help": _PLAIN_HELP.get(name, schema["description"]),
        "default": schema.get("default"),
        "type": kind.get("type", "string"),
        "items": kind["items"].get("type", "object") if "items" in kind else None,
        "choices": kind.get("enum"),
        "min": least,
        "max": kind.get("maximum", schema.get("le")),
        "sentinels": [value for value in below if _takes(group, name, value)],
        "needs": _NEEDS.get(name),
    }


def _takes(group: type[ConfigModel], name: str, value: int) -> bool:
    try:
        group.model_validate({name: value})
    except ValidationError:
        return False
    return True
