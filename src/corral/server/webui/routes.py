"""The routes that only the web page needs: its forms, and its list of models."""

import asyncio

from fastapi import APIRouter, Response
from fastapi.encoders import jsonable_encoder

from corral.apis.common import encoding
from corral.catalog import ModelFile, ModelInfo
from corral.server.routes.admin import only_open
from corral.server.serving import Ready, Serving
from corral.server.sse import json_response
from corral.server.webui.forms import forms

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
    files = await asyncio.to_thread(lambda: engine.resolver.present_files)
    listed = {info.path: info for info in infos if not info.source}
    served = {file.name: _entry(serving, file, listed.get(file.path)) for file in files}
    # Of two with one name, the second has a `problem` that says so, and a request gets the first.
    owners: dict[str, ModelInfo] = {}
    for info in infos:
        owners.setdefault(info.name, info)
    models = served | {name: _entry(serving, info, info) for name, info in owners.items()}
    removed = {file.name for file in engine.loaded} - models.keys()
    default = None if engine.default_model in removed else engine.default_model
    return json_response({"default": default, "models": list(models.values())})


def _entry(serving: Serving, model: ModelFile | ModelInfo, info: ModelInfo | None) -> encoding.Json:
    """Describe one model. One that was named on the command line may have no `info`."""
    facts = {name: getattr(info, name) for name in _FACTS} if info else {"kind": model.kind}
    settings = serving.engine.resolver.standing_settings(model)
    # Until a model is loaded, it sees if it has a projector.
    has_projector = bool(settings.get("mmproj")) and model.kind in ("chat", "completion")
    loaded = serving.loaded_facts(model.name)
    return {
        "name": model.name,
        **facts,
        "vision": loaded.sees if loaded else has_projector,
        "has_adapters": bool(settings.get("lora")),
        "removable": isinstance(model, ModelInfo) and model.stored,
        "settings": only_open(model.settings),
        "defaults": jsonable_encoder(model.defaults),
    }
