"""What `Engine` and `AsyncEngine` have in common: their settings and their models."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corral.catalog import Catalog, ModelFile, Progress
from corral.client.streams import Closed
from corral.config.base import ConfigModel
from corral.config.model import Settings
from corral.config.server import Hosting, Sources
from corral.core import units
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.events import Event, Failed
from corral.core.stats import ModelStatus
from corral.runtime.resolver import ModelResolver, ResolvedModel
from corral.runtime.supervisor import Supervisor
from corral.runtime.transport import RequestHandle, Transport, error_of

ModelName = str | os.PathLike[str]
"""A GGUF file, a folder, `owner/repo[:quant]` on Hugging Face, or a name that `corral list` shows."""

Model = ModelName | None
"""None is the `default_model`, if the engine was given one."""

KeepAlive = float | str | None
"""How long the model stays loaded once it is idle: seconds or a duration such as "5m". -1: for ever."""


_Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class BaseEngine:
    def __init__(
        self,
        *,
        home: str | os.PathLike[str] | None = None,
        models_dir: _Paths = None,
        config_file: _Paths = None,
        trust_names: bool = True,
        transport: Transport | None = None,
        **settings: Any,
    ) -> None:
        """Nothing is loaded until a request or `load` names a model.

        `home` is where downloads and the cache are kept, in place of `CORRAL_HOME`. Models in `models_dir`, a folder or
        several, go by their names, as do those that a `config_file` describes. Without `trust_names`, a request reaches
        only listed models and those given to `load`: set that when names come from other people.

        `settings` are those of `corral.Hosting`, such as `max_loaded`, and those of `corral.Settings`, which apply to
        every model whose own file does not say otherwise. `transport` replaces the local worker processes; a cluster
        passes its own.
        """
        home = Path(home).absolute() if home else None
        self._trust_names = trust_names
        self._hosting = Hosting.from_keywords(settings, Settings)
        shared = _settings(settings, Hosting)
        sources = Sources.from_keywords({"models_dir": models_dir, "config_file": config_file})
        self.catalog = Catalog(home, sources.paths, settings=shared)
        # The callback must not refer to the engine, which closes when it is collected.
        self.transport = transport or Supervisor(self._hosting, on_admit=lambda model: resolver.serve(model))
        """What runs the models. Corral's server and cluster use it; a program has no need to."""
        self.resolver = resolver = ModelResolver(
            self.catalog, shared, self._hosting, home, self.transport.is_loaded
        )
        """What turns a model's name into its files and settings. It too is for the server and the cluster."""
        self._close = weakref.finalize(self, self.transport.close)

    @property
    def loaded(self) -> list[ModelFile]:
        """Every model that this engine has loaded, first one first. `status` tells which of them still are."""
        return self.resolver.files

    @property
    def default_model(self) -> str | None:
        """The one given as `default_model`, or else the first that was loaded."""
        if not (name := self._hosting.default_model):
            return next((file.name for file in self.loaded), None)
        # A path gives way to its model's name once it is loaded, unless another model has that name.
        if (target := self.resolver.last(name)) and (named := self.resolver.last(target.file.name)):
            return named.file.name if named.identity == target.identity else name
        return name

    def refresh(self) -> None:
        """After a change in the catalog: the very next request sees it, and not only one a moment later."""
        self.resolver.recheck()

    def status(self) -> list[ModelStatus]:
        """The models that are loaded, loading or waiting to be. It never blocks."""
        return self.transport.statuses()

    def close(self) -> None:
        """Unload every model, and wait for that. Requests that are still running fail."""
        self._close()

    def _name_of(self, model: Model) -> str:
        return name_of(self.default_model if model is None and self._hosting.default_model else model)

    def _look_up_with(
        self, name: str, trusted: bool, progress: Progress | None, settings: Mapping[str, Any]
    ) -> ResolvedModel:
        overrides = _settings(settings).given(Settings)
        target = self.resolver.look_up(name, trusted, progress)
        return self.resolver.override(target, overrides) if overrides else target

    def _preview(self, name: str, trusted: bool, settings: Mapping[str, Any]) -> ResolvedModel:
        overrides = _settings(settings).given(Settings)
        target = self.resolver.look_up(name, trusted)
        return self.resolver.preview(target, overrides) if overrides else target

    @contextmanager
    def _submitted(self, ticket: RequestHandle, closed: Closed | None = None) -> Iterator[None]:
        """Leaving cancels. So does `closed`, and an empty delivery then wakes the reader."""

        def cancel(_: Closed) -> None:
            self.transport.cancel(ticket)
            ticket.deliver([])

        try:
            self.transport.submit(ticket)
            if abort := ticket.context.abort:
                abort.add_done_callback(lambda _: self.transport.abort(ticket))
            if closed:
                closed.add_done_callback(cancel)
            yield
        finally:
            self.transport.cancel(ticket)

    @contextmanager
    def _loading(self, ticket: RequestHandle) -> Iterator[None]:
        """Settings that the model cannot be loaded with must not fail its later requests too."""
        with self._submitted(ticket):
            try:
                yield
            except CorralError:
                self.resolver.forget_overrides(ticket.target)
                raise

    def _unload(self, model: Model) -> list[Future[None]]:
        name = self._name_of(model)
        target = self.resolver.last(name)
        if target:
            self.resolver.forget_overrides(target)
        self.resolver.recheck()  # A file that has gone was only good while its model was loaded.
        return self.transport.unload(name, target.identity if target else None)


def name_of(model: Model) -> str:
    if not isinstance(model, str | os.PathLike):
        raise InvalidRequestError(f"The model must be a name or a path, not {type(model).__name__}.")
    return os.fspath(model)


def seconds_of(keep_alive: KeepAlive) -> float | None:
    try:
        return None if keep_alive is None else units.parse_duration(keep_alive)
    except ValueError as error:
        raise InvalidRequestError(f"keep_alive {error}.") from None


def _settings(keywords: Mapping[str, Any], *beside: type[ConfigModel]) -> Settings:
    """With its paths taken from the working folder."""
    return Settings.from_keywords(keywords, *beside).anchored(Path())


def unless_failed(event: Event) -> Event:
    if isinstance(event, Failed):
        raise error_of(event)
    return event
