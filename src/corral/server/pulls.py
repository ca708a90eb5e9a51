"""The downloads that a server runs by itself, so that they outlast the request and the page that started them.

Each runs on a thread of its own. One that has stopped is known by its files, so it outlasts the server too.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from corral.apis.common.errors import HttpError
from corral.catalog import Step, names
from corral.catalog.hub.workspaces import Unfinished
from corral.client.base import BaseEngine
from corral.core.errors import CorralError

log = logging.getLogger(__name__)

# A pull that has finished stays listed this long, so that each page which watches it can say so.
_DONE_SECONDS = 30
# `stop` waits this long for a pull's thread. One that waits for a hub which hangs ends only at its timeout.
_STOP_SECONDS = 1


class PullStatus(Struct, frozen=True):
    """The state of one download."""

    model: str
    state: Literal["running", "stopped", "failed", "done", "elsewhere"]
    """A pull is `elsewhere` if another program, or a client of Ollama's API, runs it."""
    action: str = "starting"
    """What a running pull is doing, as in `Step`."""
    done_bytes: int = 0
    total_bytes: int = 0
    """The size of the whole action, or 0 if that is not known."""
    error: str | None = None
    resumable: bool = True
    """Whether pulling `model` goes on with it. Some files do not tell which model they are for."""


class _StoppedError(Exception):
    """Ends a download that was told to stop."""


class _Pull:
    """One download, which starts when it is made."""

    def __init__(self, engine: BaseEngine, name: str) -> None:
        self._name = name
        self._step: Step | None = None
        self._error: str | None = None
        self._is_stopped = False
        self.is_discarded = False
        """Whether its files are to be deleted as soon as its thread has let go of them."""
        self._done_at = math.inf
        # The server need not wait for it on exit, since a download resumes.
        self._thread = threading.Thread(target=self._run, args=[engine], name="corral-pull", daemon=True)
        self._thread.start()

    @property
    def status(self) -> PullStatus:
        if self._done_at < math.inf:
            return PullStatus(self._name, "done")
        state: Literal["stopped", "failed", "running"] = (
            "stopped" if self._is_stopped else "failed" if self._error else "running"
        )
        if step := self._step:
            return PullStatus(self._name, state, step.action, step.done_bytes, step.total_bytes, self._error)
        return PullStatus(self._name, state, error=self._error)

    @property
    def is_past(self) -> bool:
        """Whether there is no more to tell of it than the store does."""
        if self._done_at < math.inf:
            return time.monotonic() - self._done_at > _DONE_SECONDS
        return self._is_stopped and not (self.is_discarded or self._thread.is_alive())

    def stop(self) -> None:
        self._is_stopped = True
        self.wait(_STOP_SECONDS)

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the download's thread, and return whether it has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self, engine: BaseEngine) -> None:
        try:
            engine.catalog.find(self._name, download=True, progress=self._follow)
        except _StoppedError:
            pass
        except CorralError as error:
            self._error = str(HttpError.of(error))
        except Exception:  # The end of a thread would otherwise stop the server.
            log.exception("The pull of %s met a bug in Corral.", self._name)
            self._error = "This is a bug in Corral. Its log has the details."
        else:
            engine.refresh()
            self._done_at = time.monotonic()

    def _follow(self, step: Step) -> None:
        if self._is_stopped:
            raise _StoppedError
        self._step = step


class Pulls:
    """A server's downloads, by the names of their models. Its methods may block, and are safe from any thread."""

    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self._pulls: dict[str, _Pull] = {}
        self._lock = threading.Lock()

    def start(self, name: str) -> PullStatus:
        """Start or resume a download. One that is running just goes on."""
        with self._lock:
            pull = self._pulls.get(_key(name))
            if not pull or pull.status.state != "running":
                pull = self._pulls[_key(name)] = _Pull(self._engine, names.on_hub(name))
        return pull.status

    def stop(self, name: str) -> bool:
        """Stop a download and keep its files. Return whether it was running."""
        pull = self._pulls.get(_key(name))
        if not pull or pull.status.state != "running":
            return False
        pull.stop()
        return True

    def discard(self, name: str) -> int:
        """Stop a download, delete its files and forget it. Return the bytes that this frees.

        One that waits for a hub which hangs leaves the list at once, and loses its files when it gives up.
        """
        self.stop(name)
        pull, left = self._pulls.get(_key(name)), self._files_of(name)
        if not (left or pull):
            raise HttpError(404, f"No download of {name} is unfinished; GET /corral/pulls lists them.")
        if not pull or pull.wait(0):
            self._delete(name, pull)
        elif not pull.is_discarded:
            pull.is_discarded = True
            threading.Thread(
                target=self._delete_later, args=[name, pull], name="corral-discard", daemon=True
            ).start()
        return sum(one.size_bytes for one in left)

    def _files_of(self, name: str) -> list[Unfinished]:
        return [one for one in self._engine.catalog.workspaces.unfinished() if _key(one.name) == _key(name)]

    def _delete(self, name: str, pull: _Pull | None) -> None:
        for files in self._files_of(name):
            self._engine.catalog.workspaces.discard(files, refuse_to_wait(name))
        with self._lock:
            if pull and self._pulls.get(_key(name)) is pull:
                del self._pulls[_key(name)]

    def _delete_later(self, name: str, pull: _Pull) -> None:
        """Delete a download's files once it has ended, unless it was started again. Any that stay are listed again."""
        pull.wait()
        with suppress(HttpError, CorralError):
            if self._pulls.get(_key(name)) is pull:
                self._delete(name, pull)
        pull.is_discarded = False

    def forget(self, name: str) -> None:
        """Stop telling of a finished download, since its model has been removed."""
        with self._lock:
            if (pull := self._pulls.get(_key(name))) and pull.status.state == "done":
                del self._pulls[_key(name)]

    def statuses(self) -> list[PullStatus]:
        """Describe the server's own downloads, and then the other unfinished ones in its store."""
        with self._lock:
            self._pulls = {key: pull for key, pull in self._pulls.items() if not pull.is_past}
            own = {key: pull.status for key, pull in self._pulls.items()}
            discarded = {key for key, pull in self._pulls.items() if pull.is_discarded}
        left = {_key(one.name): _status_of(one) for one in self._engine.catalog.workspaces.unfinished()}
        for key, status in own.items():
            # A pull that has failed at once still has the files of the one that it was to resume.
            if (files := left.pop(key, None)) and status.state in ("stopped", "failed"):
                own[key] = replace(status, done_bytes=files.done_bytes)
        return [status for key, status in (own | left).items() if key not in discarded]


def refuse_to_wait(name: str) -> Callable[[], None]:
    """Make the `OnWait` of a request that deletes files, which must not hang for as long as a download takes."""

    def refuse() -> None:
        raise HttpError(
            409, f"A download from the repository of {name} has not ended yet. Try again when it has."
        )

    return refuse


def _key(name: str) -> str:
    return names.identity(names.on_hub(name))


def _status_of(pull: Unfinished) -> PullStatus:
    return PullStatus(
        pull.name,
        "elsewhere" if pull.is_running else "stopped",
        done_bytes=pull.size_bytes,
        resumable=bool(pull.origin and not pull.origin.folder),
    )
