"""The part of `Engine` and `AsyncEngine` that needs no event loop: their settings, their models and their transport."""

import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Unpack

from corral.catalog import Catalog, ModelFile, Progress, Step
from corral.client.streams import Closed
from corral.config.base import ConfigModel, plain
from corral.config.keywords import EngineKeywords
from corral.config.model import Settings
from corral.config.server import Hosting, Sources
from corral.core import system, units
from corral.core.errors import InvalidRequestError
from corral.core.events import Event, Failed
from corral.core.model_info import ModelFacts
from corral.core.stats import ModelStatus
from corral.runtime.resolver import ModelResolver, NewSettings, ResolvedModel
from corral.runtime.supervisor import Supervisor
from corral.runtime.survey import capacity
from corral.runtime.threads import Call
from corral.runtime.transport import DEFAULT_CONTEXT, RequestContext, RequestHandle, Transport, error_of

ModelName = str | os.PathLike[str]
"""A GGUF file, a folder, `owner/repo[:quant]` on Hugging Face, or a name that `corral list` shows."""

Model = ModelName | None
"""A model's name, or None for the `default_model` that the engine was given."""

KeepAlive = float | str | None
"""How long a model stays loaded once it is idle: seconds, or a duration such as "5m". -1 means no limit."""

_Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class BaseEngine:
    """The constructor and the methods that `Engine` and `AsyncEngine` share."""

    def __init__(
        self,
        *,
        home: str | os.PathLike[str] | None = None,
        models_dir: _Paths = None,
        config_file: _Paths = None,
        trust_names: bool = True,
        transport: Transport | None = None,
        **settings: Unpack[EngineKeywords],
    ) -> None:
        """Make an engine. Nothing is loaded until a request or `load` names a model.

        `home` is where downloads and the prefix cache are kept, in place of `CORRAL_HOME`. The models in `models_dir`,
        which is a folder or several, can be requested by name, as can those that a `config_file` describes.

        Turn `trust_names` off when model names come from other people. A request then reaches only listed models and
        those given to `load`.

        `settings` are the fields of `corral.Hosting`, such as `max_loaded`, and of `corral.Settings`, such as
        `context`. The latter apply to every model whose own file does not say otherwise. A wrong one raises
        `InvalidRequestError`. `transport` replaces the local worker processes; a cluster passes its own.

            engine = corral.Engine(context=8192, max_loaded=2, keep_alive="10m")
        """
        home = Path(home).absolute() if home else None
        self._trust_names = trust_names
        self._hosting = Hosting.from_keywords(settings, Settings)
        shared = _settings(settings, Hosting)
        sources = Sources.from_keywords({"models_dir": models_dir, "config_file": config_file})
        self.catalog = Catalog(home, sources.paths, settings=shared, capacity=capacity)
        """The models on this machine, with methods to list and download them."""
        # The callback must not refer to the engine, which closes when it is collected.
        self.resolver = ModelResolver(
            self.catalog, shared, self._hosting, home, lambda model: chosen.is_loaded(model)
        )
        """The resolver of a model's name to its files and settings. It is for Corral's server and cluster."""
        chosen: Transport = transport or Supervisor(self._hosting, self.resolver)
        self.transport = chosen
        """The transport that runs the models. Corral's server and cluster use it; a program has no need to."""
        self._close = weakref.finalize(self, self.transport.close)
        self._closing = threading.RLock()
        _engines.add(self)

    @property
    def loaded(self) -> list[ModelFile]:
        """Every model that this engine has ever loaded, in that order. `status` tells which are loaded now."""
        return self.resolver.files

    @property
    def default_model(self) -> str | None:
        """The name of the model that was given as `default_model`, or else of the first that was loaded."""
        if not (name := self._hosting.default_model):
            return next((file.name for file in self.loaded), None)
        # Once a path is loaded, its model's name is returned instead, unless another model has that name.
        if (resolved := self.resolver.last(name)) and (named := self.resolver.last(resolved.file.name)):
            return named.file.name if named.identity == resolved.identity else name
        return name

    def refresh(self) -> None:
        """Make the very next request see a change to the catalog or a model file, instead of one a moment later."""
        self.resolver.recheck()

    def status(self) -> list[ModelStatus]:
        """Return a `ModelStatus` for each model that is loaded, loading or waiting to be. This never blocks."""
        return self.transport.statuses()

    def close(self) -> None:
        """Unload every model, and wait until that is done. Requests that are still running fail.

        Leaving a `with` block does this, and so does garbage collection.
        """
        if sys.is_finalizing():  # The exit handlers have closed the engine, and no new thread would run.
            return

        def close() -> None:
            with self._closing:  # A second call waits for one whose caller Ctrl-C has interrupted.
                self._close()

        # Ctrl-C reaches only the main thread, where it would leave the workers running for good.
        if threading.current_thread() is threading.main_thread():
            Call(close).start_or_run().result()
        else:
            close()

    def _after_fork(self) -> None:
        """Start afresh in the child of a fork, where this engine's threads are gone and its workers are another's."""
        self._closing = threading.RLock()
        if isinstance(self.transport, Supervisor) and self._close.alive:
            self.transport.after_fork()

    def _name_of(self, model: Model) -> str:
        return name_of(self.default_model if model is None and self._hosting.default_model else model)

    def _resolve_with(
        self, name: str, trusted: bool, progress: Progress | None, new: NewSettings
    ) -> ResolvedModel:
        """Resolve a name for `load` or `estimate`. The model keeps new settings only once it has loaded with them."""
        new = replace(new, values=_settings(new.values).given(Settings))
        resolved = self.resolver.look_up(name, trusted, progress)
        return self.resolver.for_trial(resolved, new) if new.values or new.reset or new.save else resolved

    @contextmanager
    def _submitted(self, handle: RequestHandle, closed: Closed | None = None) -> Iterator[None]:
        """Submit a request, and cancel it when the block is left.

        Cancelling `closed` cancels the request too, and an empty batch of events then wakes the reader.
        """

        def cancel(_: Closed) -> None:
            self.transport.cancel(handle)
            handle.deliver([])

        try:
            self.transport.submit(handle)
            if abort := handle.context.abort:
                abort.add_done_callback(lambda _: self.transport.abort(handle))
            if closed:
                closed.add_done_callback(cancel)
            yield
        finally:
            self.transport.cancel(handle)

    def _unload(self, model: Model) -> list[Future[None]]:
        """Start to unload a model, and return a future for the exit of each of its worker processes."""
        name = self._name_of(model)
        resolved = self.resolver.last(name)
        self.resolver.recheck()  # A deleted file's name resolved only while its model was loaded.
        return self.transport.unload(name, resolved.identity if resolved else None)


_engines: weakref.WeakSet[BaseEngine] = weakref.WeakSet()


def _start_engines_afresh() -> None:
    for engine in _engines:
        engine._after_fork()


system.after_fork(_start_engines_afresh)


def load_blocking(
    engine: BaseEngine,
    resolved: ResolvedModel,
    keep_alive: float | None = None,
    progress: Progress | None = None,
    context: RequestContext = DEFAULT_CONTEXT,
) -> ModelFacts:
    """Load a model in an engine of either kind, and wait for that without an event loop."""
    inbox: SimpleQueue[list[Event] | Step] = SimpleQueue()
    handle = RequestHandle(
        resolved, None, inbox.put, keep_alive=keep_alive, progress=inbox.put, context=context
    )
    with engine._submitted(handle):
        while isinstance(update := inbox.get(), Step):
            if progress:
                progress(update)
        raise_if_failed(update[-1])
    assert handle.facts
    return handle.facts


def name_of(model: Model) -> str:
    """Return a model's name or path as a string, or raise `InvalidRequestError`."""
    if not isinstance(model, str | os.PathLike):
        raise InvalidRequestError(f"The model must be a name or a path, not {type(model).__name__}.")
    return str(os.fspath(model))  # NumPy's strings are of a subclass.


def keep_alive_seconds(keep_alive: KeepAlive) -> float | None:
    """Parse a `keep_alive` argument, or raise `InvalidRequestError`."""
    try:
        return None if keep_alive is None else units.parse_duration(plain(keep_alive))
    except ValueError as error:
        raise InvalidRequestError(f"keep_alive {error}.") from None


def with_keep_alive(settings: Mapping[str, Any], seconds: float | None) -> Mapping[str, Any]:
    """Add `load`'s own `keep_alive` to its settings, for a load that states all of them."""
    return settings if seconds is None else {**settings, "keep_alive": seconds}


def _settings(keywords: Mapping[str, Any], *beside: type[ConfigModel]) -> Settings:
    """Validate keywords as `Settings`, with relative paths resolved against the working folder."""
    return Settings.from_keywords(keywords, *beside).anchored(Path())


def raise_if_failed(event: Event) -> Event:
    """Raise the error that a `Failed` event carries, and return any other event."""
    if isinstance(event, Failed):
        raise error_of(event)
    return event
