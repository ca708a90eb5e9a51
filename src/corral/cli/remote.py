"""The client with which commands talk to a running server."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer

from corral.catalog import ModelFile, Progress, Step
from corral.config.server import AuthConfig, ListenConfig
from corral.core.errors import ContextOverflowError, CorralError, InvalidRequestError, ModelNotFoundError
from corral.core.model_info import ModelFacts
from corral.core.stats import ModelStatus

Host = Annotated[str, typer.Option(envvar="CORRAL_HOST", help="The server's address.")]
Port = Annotated[int, typer.Option(envvar="CORRAL_PORT", min=0, max=65535, help="The server's port.")]
Key = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        envvar="CORRAL_API_KEY",
        metavar="KEY",
        help="Send this API key, if the server requires one.",
    ),
]
Json = dict[str, Any]
T = TypeVar("T")

DEFAULT_PLACE = ListenConfig.model_construct()
POLL_SECONDS = 0.2
"""How often a server that is starting is asked whether it is ready."""
_TIMEOUT_SECONDS = 10
# A server that listens on every address is reached on loopback.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_REMEDY = "Start one with `corral serve`, or give --host and --port."


class NoServerError(CorralError):
    """Nothing answers at the address, or something that is not Corral."""


class _StartingError(CorralError):
    """The server is still loading the models that it was started with."""


class FoundModel(msgspec.Struct):
    """The model that a name means to a server."""

    name: str
    path: str
    source: str | None
    defaults: Json

    def is_same(self, file: ModelFile) -> bool:
        """Return whether this is the model that the name means to this process too."""
        ours = (file.path.resolve(), file.source and file.source.resolve())
        return ours == (Path(self.path).resolve(), self.source and Path(self.source).resolve())


class _Listing(msgspec.Struct):
    models: list[ModelStatus]


@dataclass(frozen=True)
class Server:
    """A Corral server at an address. Each method raises `NoServerError` if there is none."""

    host: str
    port: int
    keys: str | None = None
    """One API key, or all of the server's, as its variable holds them."""

    @property
    def url(self) -> str:
        host = _LOOPBACK.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    @property
    def key(self) -> str | None:
        return next(iter(AuthConfig.from_keywords({"api_key": (self.keys or "").split()}).api_key), None)

    def statuses(self) -> list[ModelStatus]:
        """Return the models that are loaded or loading. The server answers this while it starts, too."""
        return self._read("/corral/models", None, _Listing).models

    def names(self) -> list[str] | None:
        """Return the names of all the server's models, or None while it is starting."""
        try:
            return [model["id"] for model in self._read("/v1/models", None, Json)["data"]]
        except _StartingError:
            return None

    def find(self, name: str) -> FoundModel | None:
        try:
            return self._read("/corral/find", {"model": name}, FoundModel)
        except ModelNotFoundError:
            return None

    def load(self, name: str, progress: Progress | None, keep_alive: str | None) -> ModelFacts:
        for event in self.events("/corral/load", {"model": name, "stream": True, "keep_alive": keep_alive}):
            if "facts" in event:
                return msgspec.convert(event["facts"], ModelFacts)
            if progress:
                progress(msgspec.convert(event, Step))
        raise self._broke_off()

    def unload(self, name: str) -> bool:
        return bool(self.post("/corral/unload", {"model": name})["unloaded"])

    def post(self, route: str, body: Json) -> Json:
        return self._read(route, body, Json)

    def events(self, route: str, body: Json) -> Generator[Json]:
        """Post `body`, and yield the server-sent events of the reply. Closing the iterator cancels the request."""
        with self._request(route, body) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    if "error" in (event := msgspec.json.decode(line.removeprefix(b"data: "))):
                        raise self._error(response.status, event)
                    yield event
        raise self._broke_off()

    def _read(self, route: str, body: Json | None, kind: type[T]) -> T:
        with self._request(route, body) as response:
            return msgspec.json.decode(response.read(), type=kind)

    @contextmanager
    def _request(self, route: str, body: Json | None) -> Iterator[Any]:
        """GET a route, or POST `body` to it. A POST may wait for a model, so it has no timeout."""
        from http.client import HTTPConnection, HTTPException  # It is slow to import.

        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {self.key}"} if self.key else {}
        )
        method, text, timeout = ("POST", json.dumps(body), None) if body else ("GET", None, _TIMEOUT_SECONDS)
        try:
            with closing(
                HTTPConnection(_LOOPBACK.get(self.host, self.host), self.port, timeout)
            ) as connection:
                connection.request(method, route, text, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._error(response.status, msgspec.json.decode(response.read()))
                    yield response
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise NoServerError(f"No server answers on {self._place} ({reason}). {_REMEDY}") from None
        except (HTTPException, msgspec.MsgspecError):
            raise self._not_corral() from None

    def _error(self, status: int, answer: object) -> CorralError:
        """Turn an error's body back into the exception that an engine in this process would have raised."""
        match answer:
            case {"error": {"code": "invalid_api_key"}}:
                return CorralError(
                    f"The server on {self._place} needs a valid key. Give --api-key or CORRAL_API_KEY."
                )
            case {"error": {"code": "model_not_found", "message": str(message)}}:
                return ModelNotFoundError(message)
            case {"error": {"code": "context_length_exceeded", "message": str(message)}}:
                return ContextOverflowError(message)
            case {"error": {"message": str(message)}} if status != 404:
                return {400: InvalidRequestError, 503: _StartingError}.get(status, CorralError)(message)
        return self._not_corral()

    @property
    def _place(self) -> str:
        return f"{self.host} port {self.port}"

    def _not_corral(self) -> NoServerError:
        return NoServerError(f"There is no Corral server on {self._place}. {_REMEDY}")

    def _broke_off(self) -> NoServerError:
        return NoServerError(f"The server on {self._place} broke off its reply. See its log.")
