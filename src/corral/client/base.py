"""What `Engine` and `AsyncEngine` have in common: their settings and their models."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from corral.catalog import Catalog, ModelFile
from corral.client.streams import Closed
from corral.core import errors
from corral.core.errors import InvalidRequestError
from corral.core.events import Event, Failed
from corral.core.settings import Settings
from corral.runtime.worker import Deliver, Worker
from corral.runtime.workers import Workers

ModelName = str | os.PathLike[str]
"""A GGUF file, a folder, `owner/repo[:quant]` on Hugging Face, or a name that `corral list` shows."""

KeepAlive = float | str | None
"""How long the model stays loaded once it is idle: seconds or a duration such as "5m". -1: for ever."""


class BaseEngine:
    def __init__(
        self,
        *,
        home: str | os.PathLike[str] | None = None,
        models_dir: ModelName | Iterable[ModelName] | None = None,
        trust_names: bool = True,
        **settings: Any,
    ) -> None:
        """Nothing is loaded until a request or `load` names a model.

        `home` is where downloads and the cache are kept, in place of `CORRAL_HOME`. Models in `models_dir`, a folder or
        several, go by their names. Without `trust_names`, a request reaches only listed models and those given
        to `load`: set that when names come from other people. `settings` apply to every model.
        """
        folders = [models_dir] if isinstance(models_dir, str | os.PathLike) else models_dir or ()
        home = Path(home) if home else None
        self.catalog = Catalog(home, [Path(folder) for folder in folders])
        self._trust_names = trust_names
        self._workers = Workers(self.catalog, Settings.from_keywords(settings), home)
        self._close = weakref.finalize(self, self._workers.close)

    @property
    def loaded(self) -> list[ModelFile]:
        """Every model that this engine has loaded, first one first."""
        return self._workers.files

    def close(self) -> None:
        """Unload every model, and wait for that. Requests that are still running fail."""
        self._close()


def name_of(model: ModelName) -> str:
    if not isinstance(model, str | os.PathLike):
        raise InvalidRequestError(f"The model must be a name or a path, not {type(model).__name__}.")
    return os.fspath(model)


def cancel_when(closed: Closed | None, worker: Worker, request_id: int, deliver: Deliver) -> None:
    """An empty delivery then wakes the reader."""

    def cancel(_: Closed) -> None:
        worker.cancel(request_id)
        deliver([])

    if closed:
        closed.add_done_callback(cancel)


def unless_failed(event: Event) -> Event:
    if isinstance(event, Failed):
        raise errors.by_name(event.error)(event.message)
    return event
