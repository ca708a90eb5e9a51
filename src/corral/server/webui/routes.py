"""The routes that only the web page needs: its forms, and its list of models."""

import asyncio
from collections.abc import Collection
from functools import cache

from fastapi import APIRouter, Response
from fastapi.encoders import jsonable_encoder

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.catalog import ModelFile, ModelInfo
from corral.config.base import ConfigModel
from corral.config.chat import ChatOptions
from corral.config.model import GROUPS
from corral.config.options import Options
from corral.server.routes.admin import OPEN_SETTINGS
from corral.server.serving import Ready
from corral.server.sse import json_response

# The page shows one reply, as text alone.
_UNSHOWN_OPTIONS = {"n", "echo", "logprobs", "prompt_logprobs"}

router = APIRouter()

_FACTS = ("kind", "size_bytes", "problem", "architecture", "parameters", "quantization", "trained_context")


@router.get("/corral/forms")
async def get_forms() -> Response:
    """Give the options of a request and the settings of a load, in groups, each with its type, default and help."""
    return json_response(forms())


@router.get("/corral/catalog")
async def get_catalog(serving: Ready) -> Response:
    """List every model that a request may name, loaded or not, and those that have a `problem`."""
    engine = serving.engine
    infos = await asyncio.to_thread(engine.catalog.list)
    listed = {info.path: info for info in infos if not info.source}
    served = {file.name: _entry(file, listed.get(file.path)) for file in engine.loaded}
    # Of two with one name, the second has a `problem` that says so, and a request gets the first.
    owners: dict[str, ModelInfo] = {}
    for info in infos:
        owners.setdefault(info.name, info)
    models = served | {name: _entry(info, info) for name, info in owners.items()}
    return json_response({"default": engine.default_model, "models": list(models.values())})


def _entry(model: ModelFile | ModelInfo, info: ModelInfo | None) -> encoding.Json:
    """Describe one model. One that was named on the command line may have no `info`."""
    facts = {name: getattr(info, name) for name in _FACTS} if info else {"kind": model.kind}
    settings = {name: value for name, value in model.settings.items() if name in OPEN_SETTINGS}
    return {"name": model.name, **facts, "settings": settings, "defaults": jsonable_encoder(model.defaults)}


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
