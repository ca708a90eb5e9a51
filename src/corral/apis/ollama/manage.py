"""Creates, copies and deletes models. These touch files, so they are called off the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, model_validator

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.protocol import ApiRequest, Unsupported
from corral.apis.ollama import models, protocol
from corral.apis.ollama.models import digest, template_of
from corral.apis.ollama.protocol import Template, Turn, as_jinja
from corral.apis.ollama.stream import error_body
from corral.catalog import ModelInfo, Step, names
from corral.catalog.hub.source import repository_source
from corral.catalog.templates.ollama import opened_with
from corral.client.async_engine import AsyncEngine
from corral.config.base import ConfigModel
from corral.core.errors import CorralError, InvalidRequestError, ModelError, ModelNotFoundError


class NameRequest(ApiRequest):
    model: str = Field(validation_alias=AliasChoices("model", "name"))

    @model_validator(mode="before")
    @classmethod
    def _blank_is_absent(cls, body: Any) -> Any:
        """Ollama's Go client sends both spellings, and fills in one."""
        return {key: value for key, value in body.items() if value != ""} if isinstance(body, dict) else body


class ProgressRequest(NameRequest):
    stream: bool = True


class CreateRequest(ProgressRequest):
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("files", "adapters"), ({},)),
        **dict.fromkeys(("quantize", "quantization", "modelfile", "path", "renderer", "parser"), ("",)),
    }

    base: str = Field(alias="from")
    """A model that /api/tags lists."""
    template: Template = ""
    system: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    messages: tuple[Turn, ...] = ()
    """They open every conversation."""
    license: str | tuple[str, ...] = ""
    """It is not kept, and the reply says so."""


class CopyRequest(ConfigModel):
    source: str = Field(min_length=1)
    destination: str = Field(min_length=1)


def create(engine: AsyncEngine, body: CreateRequest) -> None:
    base = models.named(engine, body.base)
    if base.problem:
        raise ModelError(base.problem)
    for other in models.models(engine):
        if names.identity(other.name) == names.identity(body.model) and not (other.stored and other.source):
            raise InvalidRequestError(f"{other.name} was not made by create or copy; choose another name.")
    values = protocol.of_a_model(body.parameters)
    values |= {"system_prompt": body.system} if body.system else {}
    values |= {"chat_template": _template(base, body)} if body.template or body.messages else {}
    engine.catalog.create(body.model, base, **values)
    engine.refresh()


def _template(base: ModelInfo, body: CreateRequest) -> str:
    jinja = as_jinja(body.template) if body.template else template_of(base)
    if not jinja:
        raise InvalidRequestError(f"{base.name} has no chat template, so messages need a template too.")
    if any(turn.images or turn.tool_calls for turn in body.messages):
        raise InvalidRequestError(
            "A model's own messages can hold only text; leave out images and tool_calls."
        )
    opening = [(turn.role.lower(), turn.content) for turn in body.messages]
    return opened_with(opening, jinja) if opening else jinja


def deletable(engine: AsyncEngine, name: str) -> ModelInfo:
    info = models.named(engine, name)
    if not info.stored:
        raise HttpError(
            403, f"{info.name} is a file of your own; Corral deletes only what it pulled or created."
        )
    # Wider than the catalog's own check: a client cannot see which of the operator's model files use the weights.
    users = [other.name for other in models.models(engine) if other.path == info.path and other != info]
    if users and not info.source:
        raise HttpError(409, f"{', '.join(users)} would lose the weights of {info.name}; delete that first.")
    return info


# MERGED: Fetches a model from Hugging Face, and tells of the progress.


_SECONDS_BETWEEN_LINES = 0.1


class _AbandonedError(Exception):
    """The client has left."""


async def wanted(engine: AsyncEngine, name: str) -> str | None:
    """What to fetch. None if the model is here: apps pull theirs each time that they start."""
    with suppress(ModelNotFoundError):
        listed = await asyncio.to_thread(models.named, engine, name)
        # Its file may name weights that are not here yet. Fetching reports any other problem.
        return listed.name if listed.problem else None
    repository = names.on_hub(name)
    if not repository_source(repository) or repository.startswith("library/"):
        raise ModelNotFoundError(
            f"Corral pulls from Hugging Face, not from Ollama's registry. For {name[:200]!r}, pull a GGUF version as "
            "hf.co/owner/repo:quant, or serve what Ollama has stored with --models-dir ~/.ollama/models."
        )
    return repository


async def progress(engine: AsyncEngine, name: str | None) -> AsyncIterator[Json]:
    if name:
        yield {"status": "pulling manifest"}
        async for step in _steps(engine, name):
            yield _line(step)
    yield {"status": "success"}


async def framed(lines: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    try:
        async for line in lines:
            yield encoding.line(line)
    except CorralError as error:
        yield encoding.line(error_body(HttpError.of(error)))


async def _steps(engine: AsyncEngine, name: str) -> AsyncIterator[Step]:
    """Leaving stops the download, which the next pull resumes."""
    steps: list[Step] = []
    left = threading.Event()

    def report(step: Step) -> None:
        if left.is_set():
            raise _AbandonedError
        steps.append(step)

    def fetch() -> None:
        with suppress(_AbandonedError):
            engine.catalog.find(name, download=True, progress=report)
            engine.refresh()

    # Not one of the loop's few threads, which some long downloads would use up.
    thread = ThreadPoolExecutor(1, "corral-pull")
    fetching = asyncio.wrap_future(thread.submit(fetch))
    thread.shutdown(wait=False)
    try:
        while steps or not fetching.done():
            await asyncio.wait([fetching], timeout=_SECONDS_BETWEEN_LINES)
            news = steps[:]
            del steps[: len(news)]
            for step in {step.action: step for step in news}.values():
                yield step
        fetching.result()
    finally:
        left.set()
        fetching.cancel()


def _line(step: Step) -> Json:
    """Clients draw one bar for each digest."""
    if not step.total_bytes:
        return {"status": step.action}
    bar = digest(step.model, step.action)
    return {
        "status": f"pulling {bar[:12]}" if step.action == "downloading" else step.action,
        "digest": f"sha256:{bar}",
        "total": step.total_bytes,
        "completed": step.done_bytes,
    }
