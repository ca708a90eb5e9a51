"""Creates, copies, deletes and pulls models, for Ollama's routes of those names.

The functions that are not async touch files, so they are called off the event loop.
"""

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
from corral.apis.ollama.convert import go_template_to_jinja
from corral.apis.ollama.models import digest, list_models, named, template_of
from corral.apis.ollama.protocol import LOAD_PARAMETERS, Template, Turn, load_parameters_in
from corral.apis.ollama.stream import error_body
from corral.catalog import ModelInfo, Step, names
from corral.catalog.hub.source import repository_source
from corral.catalog.templates.ollama import opened_with
from corral.client.base import BaseEngine
from corral.config.base import ConfigModel
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import CorralError, InvalidRequestError, ModelError, ModelNotFoundError

_SECONDS_BETWEEN_LINES = 0.1
# Parameters that Ollama has retired. They are accepted and dropped.
_RETIRED_PARAMETERS = ("penalize_newline", "f16_kv", "logits_all", "vocab_only", "embedding_only")


class NameRequest(ApiRequest):
    """A request about one named model."""

    model: str = Field(validation_alias=AliasChoices("model", "name"))

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, body: Any) -> Any:
        """Treat empty strings as absent. Ollama's Go client sends both `model` and `name`, and fills in one."""
        return {key: value for key, value in body.items() if value != ""} if isinstance(body, dict) else body


class ProgressRequest(NameRequest):
    """A request whose progress can be streamed, such as one to /api/pull."""

    stream: bool = True


class CreateRequest(ProgressRequest):
    """A request to /api/create."""

    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("files", "adapters"), ({},)),
        **dict.fromkeys(("quantize", "quantization", "modelfile", "path", "renderer", "parser"), ("",)),
    }

    base: str = Field(alias="from")
    """The model whose weights are used. It must be one that /api/tags lists."""
    template: Template = ""
    system: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    messages: tuple[Turn, ...] = ()
    """The messages that open every conversation."""
    license: str | tuple[str, ...] = ""
    """A license text. Corral does not keep it, and the reply says so."""


class CopyRequest(ConfigModel):
    """A request to /api/copy."""

    source: str = Field(min_length=1)
    destination: str = Field(min_length=1)


def create(engine: BaseEngine, body: CreateRequest) -> None:
    """Add a model that shares another's weights. It may replace only a model that was itself created or copied."""
    base = named(engine, body.base)
    if base.problem:
        raise ModelError(base.problem)
    for other in list_models(engine):
        if names.identity(other.name) == names.identity(body.model) and not (other.stored and other.source):
            raise InvalidRequestError(f"{other.name} was not made by create or copy; choose another name.")
    values = _settings_and_defaults(body.parameters)
    if body.system:
        values["system_prompt"] = body.system
    if body.template or body.messages:
        values["chat_template"] = _chat_template(base, body)
    engine.catalog.create(body.model, base, **values)
    engine.refresh()


def _settings_and_defaults(parameters: dict[str, Any]) -> dict[str, Any]:
    """Convert Ollama's parameters to a model's settings and default options.

    Only `num_ctx` and the load-time parameters become settings. Any other setting may name a file, so a client may
    not set it.
    """
    not_options = (*LOAD_PARAMETERS, *_RETIRED_PARAMETERS, "num_ctx")
    options = {name: value for name, value in parameters.items() if name not in not_options}
    context = {"num_ctx": parameters.get("num_ctx") or None}
    settings = Settings.from_keywords(load_parameters_in(parameters) | context)
    return settings.given(Settings) | Options.from_keywords(options).given(Options)


def _chat_template(base: ModelInfo, body: CreateRequest) -> str:
    """Build the new model's Jinja template, with its opening messages written in."""
    jinja = go_template_to_jinja(body.template) if body.template else template_of(base)
    if not jinja:
        raise InvalidRequestError(f"{base.name} has no chat template, so messages need a template too.")
    if any(turn.images or turn.tool_calls for turn in body.messages):
        raise InvalidRequestError(
            "A model's own messages can hold only text; leave out images and tool_calls."
        )
    opening = [(turn.role.lower(), turn.content) for turn in body.messages]
    return opened_with(opening, jinja) if opening else jinja


def deletable(engine: BaseEngine, name: str) -> ModelInfo:
    """Find the model to delete, and refuse if it is the operator's own file or other models use its weights."""
    info = named(engine, name)
    if not info.stored:
        raise HttpError(
            403, f"{info.name} is a file of your own; Corral deletes only what it pulled or created."
        )
    # This check is wider than the catalog's, since a client cannot see which model files use the weights.
    users = [other.name for other in list_models(engine) if other.path == info.path and other != info]
    if users and not info.source:
        raise HttpError(409, f"{', '.join(users)} would lose the weights of {info.name}; delete that first.")
    return info


class _AbandonedError(Exception):
    """Stops a download whose client has disconnected."""


async def wanted(engine: BaseEngine, name: str) -> str | None:
    """Return the name that a pull must download, or None if the model is here already.

    That case is common, since apps pull their models each time that they start.
    """
    with suppress(ModelNotFoundError):
        listed = await asyncio.to_thread(named, engine, name)
        # A model file may name weights that are not downloaded yet. The download reports any other problem.
        return listed.name if listed.problem else None
    repository = names.on_hub(name)
    if not repository_source(repository) or repository.startswith("library/"):
        raise ModelNotFoundError(
            f"Corral pulls from Hugging Face, not from Ollama's registry. For {name[:200]!r}, pull a GGUF version as "
            "hf.co/owner/repo:quant, or serve what Ollama has stored with --models-dir ~/.ollama/models."
        )
    return repository


async def progress(engine: BaseEngine, name: str | None) -> AsyncIterator[Json]:
    """Download a model from Hugging Face, and yield its progress. With no name, only report success."""
    if name:
        yield {"status": "pulling manifest"}
        async for step in _download(engine, name):
            yield _progress_line(step)
    yield {"status": "success"}


async def framed(lines: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    """Encode progress as JSON lines. An error becomes the last line."""
    try:
        async for line in lines:
            yield encoding.line(line)
    except CorralError as error:
        yield encoding.line(error_body(HttpError.of(error)))


async def _download(engine: BaseEngine, name: str) -> AsyncIterator[Step]:
    """Download a model, and yield the latest step of each action at intervals.

    Closing the iterator stops the download, which the next pull resumes.
    """
    steps: list[Step] = []
    abandoned = threading.Event()

    def report(step: Step) -> None:
        if abandoned.is_set():
            raise _AbandonedError
        steps.append(step)

    def fetch() -> None:
        with suppress(_AbandonedError):
            engine.catalog.find(name, download=True, progress=report)
            engine.refresh()

    # The download gets its own thread, since a few long ones would use up the event loop's default executor.
    thread = ThreadPoolExecutor(1, "corral-pull")
    fetching = asyncio.wrap_future(thread.submit(fetch))
    thread.shutdown(wait=False)
    try:
        while steps or not fetching.done():
            await asyncio.wait([fetching], timeout=_SECONDS_BETWEEN_LINES)
            new_steps = steps[:]
            del steps[: len(new_steps)]
            for step in {step.action: step for step in new_steps}.values():
                yield step
        fetching.result()
    finally:
        abandoned.set()
        fetching.cancel()


def _progress_line(step: Step) -> Json:
    """Format a step of a download. Clients draw one progress bar for each digest."""
    if not step.total_bytes:
        return {"status": step.action}
    bar = digest(step.model, step.action)
    return {
        "status": f"pulling {bar[:12]}" if step.action == "downloading" else step.action,
        "digest": f"sha256:{bar}",
        "total": step.total_bytes,
        "completed": step.done_bytes,
    }
