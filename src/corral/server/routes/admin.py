"""Corral's own routes under /corral, which list, estimate, load and unload models."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field, field_validator, model_validator
from pydantic_core import to_jsonable_python

from corral.apis.common import encoding
from corral.apis.common.errors import HttpError
from corral.apis.openai.stream import error_body
from corral.catalog import Step
from corral.catalog.saved_settings import as_json
from corral.config.base import ConfigModel
from corral.config.model import ComputeSettings, DeviceSettings, PositionSettings, Settings
from corral.core.errors import CorralError
from corral.core.model_info import ModelFacts
from corral.core.units import Duration
from corral.server.caller import Caller
from corral.server.serving import Admin, Ready, ReadyOrNot
from corral.server.sse import event_stream, json_response

router = APIRouter(prefix="/corral")

# A client may give these settings. Any other names a file, runs a template or lifts a limit, and is the operator's.
OPEN_SETTINGS = {
    *("context", "kv_tokens", "threads", "gpu_layers", "parallel", "keep_alive", "drafts", "n_draft"),
    *("lora_scale", "embeddings", "pooling", "context_shift"),
    *(name for group in (ComputeSettings, DeviceSettings, PositionSettings) for name in group.model_fields),
}

# Each estimate takes a process, whose memory no budget counts.
_one_estimate = asyncio.Lock()


class NameRequest(ConfigModel):
    model: str


class SettingsRequest(ConfigModel):
    """A model, and settings to load it with."""

    model: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    """The settings of a load hold until the model is unloaded by request, or loaded with others."""
    reset: bool = False
    """Use only these settings, even if there are none, and not the saved ones or those of the last load."""

    @model_validator(mode="before")
    @classmethod
    def _no_misplaced_settings(cls, body: Any) -> Any:
        if isinstance(body, dict) and (misplaced := (body.keys() & OPEN_SETTINGS) - cls.model_fields.keys()):
            raise ValueError(f"{min(misplaced)} belongs inside settings")
        return body

    @field_validator("settings")
    @classmethod
    def _only_open_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = Settings.from_keywords(values).given(Settings)
        if closed := given.keys() - OPEN_SETTINGS:
            raise ValueError(
                f"{min(closed)} cannot be set over HTTP; set it by a flag or in the model's file"
            )
        return given


class LoadRequest(SettingsRequest):
    keep_alive: Duration | None = None
    save: bool = False
    """Once the model has loaded, save its settings, so that they outlast a restart."""
    stream: bool = False
    """Report progress, as server-sent events."""


@router.get("/models")
async def list_loaded(serving: ReadyOrNot) -> Response:
    """List the models that are loaded, loading or waiting to be."""
    return json_response({"models": serving.engine.status()})


@router.post("/find")
async def find(body: NameRequest, serving: Ready) -> Response:
    """Say which model a name means, and give its default options. Nothing is loaded."""
    file = await serving.find(body.model)
    found = {"name": file.name, "path": file.path, "source": file.source, "defaults": file.defaults}
    return json_response(to_jsonable_python(found))


@router.get("/settings")
async def get_settings(model: str, serving: Ready) -> Response:
    """Give the settings that were chosen for a model, the saved ones, and the defaults from its file and the flags."""
    resolved = await serving.resolve(model)
    layers = {
        "settings": resolved.chosen,
        "saved": resolved.file.saved,
        "defaults": {**serving.engine.resolver.shared_settings, **resolved.file.settings},
    }
    shown = {key: as_json(only_open(settings)) for key, settings in layers.items()}
    return json_response(
        {
            "model": resolved.file.name,
            **shown,
            "warnings": resolved.warnings,
            "may_change": serving.may_change_models,
        }
    )


@router.post("/estimate", dependencies=[Admin])
async def estimate(body: SettingsRequest, serving: Ready) -> Response:
    """Say what a load with these settings would choose and take. Nothing is loaded or unloaded."""
    name = serving.model_name(body.model)
    async with _one_estimate:
        return json_response(await serving.estimate(name, body.settings, reset=body.reset))


@router.post("/load")
async def load(body: LoadRequest, serving: Ready) -> Response:
    """Load a model. Giving it settings needs an admin key."""
    name = serving.model_name(body.model)
    settings = dict(body.settings)
    keep_alive = settings.pop("keep_alive", body.keep_alive)
    start = partial(serving.load, name, settings, keep_alive=keep_alive, reset=body.reset, save=body.save)
    if not body.stream:
        return json_response(_loaded(name, await start()))
    frames = _frames(name, start)
    return event_stream(_after(await anext(frames), frames))


@router.post("/unload")
async def unload(body: NameRequest, serving: Ready) -> Response:
    """Unload a model. The answer comes when the model's requests have finished and its memory is free."""
    return json_response({"model": body.model, "unloaded": await serving.unload(body.model)})


def only_open(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in OPEN_SETTINGS}


def _loaded(name: str, facts: ModelFacts) -> encoding.Json:
    return {"model": name, "action": "loaded", "facts": facts}


async def _frames(name: str, start: Callable[..., Coroutine[None, None, ModelFacts]]) -> AsyncIterator[bytes]:
    """Yield a load's progress. A failure before the first frame is raised, so that it can still get its status."""
    steps: asyncio.Queue[Step | None] = asyncio.Queue()
    loading = asyncio.create_task(start(progress=steps.put_nowait))
    loading.add_done_callback(lambda _: steps.put_nowait(None))
    has_begun = False
    try:
        while step := await steps.get():
            has_begun = True
            yield encoding.event(step)
        yield encoding.event(_loaded(name, loading.result()))
    except CorralError as error:
        if not has_begun:
            raise
        yield encoding.event(error_body(HttpError.of(error)))
    finally:
        loading.cancel()


async def _after(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for frame in rest:
        yield frame


@router.get("/caller")
async def who(serving: ReadyOrNot) -> Caller:
    """Give the key's name and tenant, and whether it may change models. Without keys, everybody may."""
    return serving.caller
