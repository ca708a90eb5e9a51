"""Finds the model that a command names: on a running server if that can serve it, or else in this process.

Both answer in OpenAI's format, written by the same code, so a command prints the same either way.
"""

import os
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from corral.catalog import Catalog, Progress
from corral.catalog.progress import progress_on_stderr
from corral.cli.naming import expand, obtain, open_catalog
from corral.cli.remote import DEFAULT_PLACE, POLL_SECONDS, FoundModel, Json, NoServerError, Server
from corral.cli.terminal import tell
from corral.client.engine import Engine
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.model_info import ModelFacts

if TYPE_CHECKING:
    from corral.apis.common.stream import PreparedRequest

CHAT_ROUTE, COMPLETION_ROUTE = "/v1/chat/completions", "/v1/completions"


class Api(Protocol):
    """Answers the bodies of OpenAI's requests, whole or streamed."""

    def post(self, route: str, body: Json) -> Json: ...

    def events(self, route: str, body: Json) -> Generator[Json]: ...


@dataclass(frozen=True)
class Connection:
    """A loaded model, and the way to it."""

    api: Api
    name: str
    """The name by which `api` knows the model."""
    facts: ModelFacts
    defaults: Json
    """The options that the model's own files set."""
    served: FoundModel | None
    """The model as the server knows it, or None if it runs in this process."""


@dataclass(frozen=True)
class Connector:
    """The flags of a command that say where models are, and where they may run."""

    server: Server | None
    sources: dict[str, Any]
    settings: dict[str, Any]
    yes: bool = False

    @contextmanager
    def connect(self, name: str, served: FoundModel | None) -> Iterator[Connection]:
        """Load a model that `locate` has found. One that is loaded in this process is unloaded on leaving."""
        if served and self.server:
            yield self.load_on(self.server, served)
            return
        with Engine(**self.sources, **self.settings) as engine:
            with _progress() as progress:
                facts = engine.load(name, progress=progress)
            _check_writes_text(name, facts)
            yield Connection(_LocalApi(engine), name, facts, dict(engine.loaded[0].defaults), None)

    def locate(self, typed: str) -> tuple[str, FoundModel | None]:
        """Return the model's name on this machine, and the server's model if that is to be used.

        A model that the server lacks is downloaded if need be, after which a server on this machine has it too.
        """
        catalog = open_catalog(self.sources, **self.settings)
        served_names = self._served_names()
        name = expand(catalog, typed, served_names or ())
        if not self.server or served_names is None:
            catalog.resolve(obtain(catalog, name, yes=self.yes))
            return name, None
        if not self._may_mean_own_files(catalog, name) and (served := self.server.find(name)):
            return name, served
        file = catalog.resolve(obtain(catalog, name, yes=self.yes))
        if (served := self.server.find(file.name)) and served.is_same(file):
            return name, served
        tell(f"Not using the server at {self.server.url}, which does not have this model.")
        return name, None

    def load_on(self, server: Server, model: FoundModel) -> Connection:
        tell(f"Using the server at {server.url}.")
        with _progress() as progress:
            facts = server.load(model.name, progress, self.settings.get("keep_alive"))
        _check_writes_text(model.name, facts)
        return Connection(server, model.name, facts, model.defaults, model)

    def _may_mean_own_files(self, catalog: Catalog, name: str) -> bool:
        """Return whether the server's model of this name might be another than the one that the user means."""
        return os.path.lexists(name) or (bool(self.sources) and catalog.can_locate(name))

    def _served_names(self) -> list[str] | None:
        """Return the names of the server's models, or None if no server is to be used."""
        if not (server := self.server):
            return None
        try:
            server.statuses()  # Other programs answer /v1/models too.
            # Settings would reload the model for all the server's clients. A request may carry `keep_alive`.
            if flags := [f"--{name.replace('_', '-')}" for name in self.settings if name != "keep_alive"]:
                tell(f"Not using the server at {server.url}, because of {', '.join(flags)}.")
                return None
            if (names := server.names()) is None:
                tell(f"Waiting for the server at {server.url} to start.")
            while names is None:
                time.sleep(POLL_SECONDS)
                names = server.names()
            return names
        except NoServerError:
            if (server.host, server.port) != (DEFAULT_PLACE.host, DEFAULT_PLACE.port):
                tell(f"No Corral server answers at {server.url}.")
        except CorralError as error:
            tell(f"Not using the server. {error}")
        return None


def _progress() -> AbstractContextManager[Progress | None]:
    return progress_on_stderr() if sys.stderr.isatty() else nullcontext()


def _check_writes_text(name: str, facts: ModelFacts) -> None:
    if facts.kind not in ("chat", "completion"):
        raise InvalidRequestError(
            f"{name} is for {facts.kind} and writes no text. Use it through `corral serve`."
        )


class _LocalApi:
    """Answers as the server's routes do, from an engine in this process."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def post(self, route: str, body: Json) -> Json:
        prepared = self._prepare(route, body)
        reply: Json = msgspec.to_builtins(prepared.whole(self._engine.run(body["model"], prepared.request)))
        return reply

    def events(self, route: str, body: Json) -> Generator[Json]:
        prepared = self._prepare(route, body)
        assert prepared.writer
        with closing(self._engine.events(body["model"], prepared.request)) as events:
            for event in events:
                for line in prepared.writer.frame(event).splitlines():
                    if line.startswith(b"data: {"):
                        yield msgspec.json.decode(line.removeprefix(b"data: "))

    def _prepare(self, route: str, body: Json) -> "PreparedRequest":
        from corral.apis.openai import convert, protocol  # It is slow to import.

        kind = protocol.ChatCompletionRequest if route == CHAT_ROUTE else protocol.CompletionRequest
        return convert.translate(body["model"], kind.from_keywords(body))
