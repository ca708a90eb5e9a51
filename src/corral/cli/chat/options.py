"""Reads request options from the text of flags and of `/set`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from corral.catalog.modelfiles.documents import read_json
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError

FIELDS = Options.model_fields | ChatOptions.model_fields
_NAMES = {
    spelling: name
    for name, spellings in (Options.spellings() | ChatOptions.spellings()).items()
    for spelling in spellings
}
# The options whose values are objects, which are written as JSON.
_OBJECTS = ("logit_bias", "chat_template_kwargs", "tools", "adapters")


def option_named(spelling: str) -> str:
    """Return the option that has this name here or in another program."""
    name = spelling.removeprefix("--").replace("-", "_").lower()
    if name not in _NAMES:
        if name in Settings.model_fields:
            flag = f"--{name.replace('_', '-')}"
            raise InvalidRequestError(f"{name} is set when the model loads. Start again with {flag}.")
        Options.from_keywords({name: None}, ChatOptions)  # This raises, and suggests the nearest name.
    return _NAMES[name]


def is_list(name: str) -> bool:
    kind = FIELDS[name].annotation
    return tuple in map(get_origin, (kind, *get_args(kind)))


def parse_options(given: Mapping[str, Any], earlier: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Return `earlier` with the `given` options, validated together, as the fields of a request's JSON."""
    values = {**earlier, **{name: _decoded(name, value) for name, value in given.items()}}
    parts = Options.from_keywords(values, ChatOptions), ChatOptions.from_keywords(values, Options)
    checked = {
        name: value
        for part in parts
        for name, value in part.model_dump(mode="json", exclude_unset=True).items()
    }
    if checked.get("seed", 0) is None:
        checked["seed"] = -1  # A null would leave a model file's seed in force.
    # A tool's name is sent as it was given, since its validated form is Corral's own.
    return {
        name: value if name in ("tools", "tool_choice") else checked.get(name)
        for name, value in values.items()
    }


def _decoded(name: str, value: Any) -> Any:
    """Read the text of an option that holds objects. Other options are converted by their validators."""
    if name == "json_schema" and isinstance(value, str):
        return (
            _json(name, value)
            if value.lstrip().startswith("{")
            else read_json(Path(value).expanduser()).value
        )
    if name in _OBJECTS and isinstance(value, list):
        items = [_json(name, item) if isinstance(item, str) else item for item in value]
        return items[0] if len(items) == 1 and isinstance(items[0], list) else items
    return _json(name, value) if name in _OBJECTS and isinstance(value, str) else value


def _json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidRequestError(f"{name} must be JSON ({error}).") from None
