"""The web page's forms, derived from the declarations of options and settings."""

from collections.abc import Collection
from functools import cache

from corral.apis.common.encoding import Json
from corral.config.base import ConfigModel
from corral.config.chat import ChatOptions
from corral.config.model import GROUPS
from corral.config.options import Options
from corral.server.routes.admin import OPEN_SETTINGS

# The page shows one reply, as text alone.
_UNSHOWN_OPTIONS = {"n", "echo", "logprobs", "prompt_logprobs"}


@cache
def forms() -> Json:
    """Derive the page's forms from the declarations of options and settings."""
    settings = [_group(title, group, OPEN_SETTINGS) for title, group in GROUPS.items()]
    return {"options": _option_groups(), "settings": [group for group in settings if group["fields"]]}


def _option_groups() -> list[Json]:
    shown = Options.model_fields.keys() - _UNSHOWN_OPTIONS
    parts = [part for part in reversed(Options.__bases__) if issubclass(part, ConfigModel)]
    rest = shown.difference(*(part.model_fields for part in parts))
    reasoning = [name for name in ChatOptions.model_fields if name.startswith("reasoning")]
    return [
        *(_group(part.__name__.removesuffix("Options"), part, shown) for part in parts),
        _group("Reasoning", ChatOptions, reasoning),
        _group("Constraints and more", Options, rest),
    ]


def _group(title: str, group: type[ConfigModel], names: Collection[str]) -> Json:
    schemas = group.model_json_schema(by_alias=False)["properties"]
    return {"title": title, "fields": [_field(name, schemas[name]) for name in schemas if name in names]}


def _field(name: str, schema: Json) -> Json:
    """Describe one input of a form. A value that can have several types is typed in as text."""
    kinds = [kind for kind in schema.get("anyOf", [schema]) if kind.get("type") != "null"]
    kind = kinds[0] if len(kinds) == 1 else {}
    return {
        "name": name,
        "help": schema["description"],
        "default": schema.get("default"),
        "type": kind.get("type", "string"),
        "choices": kind.get("enum"),
        "min": kind.get("minimum"),
        "max": kind.get("maximum"),
    }
