"""Creates, copies and deletes models. These touch files, so they are called off the event loop."""

from typing import Any, ClassVar

from pydantic import AliasChoices, Field, model_validator

from corral.apis.common.errors import HttpError
from corral.apis.common.protocol import ApiRequest, Unsupported
from corral.apis.ollama.models import template_of
from corral.catalog import ModelInfo, names
from corral.catalog.templates.ollama import opened_with
from corral.client.async_engine import AsyncEngine
from corral.config.base import ConfigModel
from corral.core.errors import InvalidRequestError, ModelError
from corral.server.ollama import listing, parameters
from corral.server.ollama.messages import Turn
from corral.server.ollama.templates import Template, as_jinja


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
    base = listing.named(engine, body.base)
    if base.problem:
        raise ModelError(base.problem)
    for other in listing.models(engine):
        if names.identity(other.name) == names.identity(body.model) and not (other.stored and other.source):
            raise InvalidRequestError(f"{other.name} was not made by create or copy; choose another name.")
    values = parameters.of_a_model(body.parameters)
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
    info = listing.named(engine, name)
    if not info.stored:
        raise HttpError(
            403, f"{info.name} is a file of your own; Corral deletes only what it pulled or created."
        )
    # Wider than the catalog's own check: a client cannot see which of the operator's model files use the weights.
    users = [other.name for other in listing.models(engine) if other.path == info.path and other != info]
    if users and not info.source:
        raise HttpError(409, f"{', '.join(users)} would lose the weights of {info.name}; delete that first.")
    return info
