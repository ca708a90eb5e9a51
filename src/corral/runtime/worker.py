"""The worker process, which runs one model.

A listener thread reads the parent's messages, other threads prepare requests (templates, tokens, grammars), one
sends coalesced events, and the main thread steps the backend's loop. Only the main thread touches that loop.
"""

import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from msgspec.structs import replace

from corral.backends.base import Backend
from corral.backends.registry import loader_for
from corral.chat.images import load as image_sources
from corral.config.load_spec import LoadSpec
from corral.core import system
from corral.core.cancellation import Cancelled, cancelled_when, check_cancelled
from corral.core.errors import CorralError, InvalidRequestError, WorkerError
from corral.core.events import Delta, Done, Event, Failed, Started
from corral.core.files import persistent_stamp
from corral.core.requests import Chat, Generate, Render, Request, Tokenize
from corral.runtime import ipc, machine
from corral.runtime.ipc import (
    Cancel,
    Events,
    FilesChanged,
    GetStats,
    GrantMemory,
    Loaded,
    LoadFailed,
    LoadModel,
    LoadProgress,
    Log,
    MemoryEstimate,
    Message,
    Part,
    Submit,
    Terminating,
    Unload,
    UseThreads,
)
from corral.runtime.threads import LargeStackPool, TenantPool

# Each message wakes the parent and its client, which then take a core from the model. So the deltas in the middle of
# a fast stream are coalesced, though still sent more often than the eye can tell.
_COALESCE_SECONDS = 0.05
_OPENING_DELTAS = 8
_HEARTBEAT_SECONDS = 1

_STACK_BYTES = 2**24
# A step gives up the interpreter's lock many times, and waits this long for it while a template is rendered.
_SWITCH_SECONDS = 0.0002


class Worker:
    """The threads of a worker process, and the input queue through which they reach its step loop."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._output = OutputBuffer(pipe)
        logging.getLogger("corral").addHandler(self._output)
        self._input_queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """The tasks that other threads want done between two steps."""
        self._granted_bytes: SimpleQueue[int] = SimpleQueue()
        self._preparing: set[int] = set()
        self._preparers = TenantPool(threads=12, threads_per_tenant=2)
        self._fetchers = TenantPool(threads=24, threads_per_tenant=8)
        """The threads for requests whose images come from another server, so that those hold up no others."""
        self._compilers = LargeStackPool(4, system.LARGEST_STACK_BYTES)
        """The threads for requests with grammars. llguidance recurses along their rules, and an overflow is fatal."""
        self._fetching_compilers = LargeStackPool(4, system.LARGEST_STACK_BYTES)
        self._backend: Backend[Any]
        self._busy_seconds = 0.0

    def listen(self, messages: Iterator[Message]) -> None:
        """Dispatch the parent's messages. This is the listener thread."""
        parts: dict[int, list[bytes]] = {}
        for message in messages:
            match message:
                case LoadModel():
                    self._input_queue.put(partial(self._load, message))
                case GrantMemory(free_bytes):
                    self._granted_bytes.put(free_bytes)
                case UseThreads(threads):
                    self._input_queue.put(partial(self._backend.set_threads, threads))
                case Part(request_id, data):
                    parts.setdefault(request_id, []).append(data)
                case Submit(request_id, last, tenant):
                    self._preparing.add(request_id)
                    packed = [*parts.pop(request_id, ()), bytes(last)]
                    self._preparers.submit(tenant, partial(self._unpack, request_id, tenant, packed))
                case Cancel(request_id):
                    parts.pop(request_id, None)
                    self._preparing.discard(request_id)
                    self._input_queue.put(partial(self._cancel, request_id))
                case GetStats():
                    self._input_queue.put(self._send_stats)
                case Unload():
                    self._input_queue.put(self._unload)
                    return
        _exit_as_orphan()

    def run(self) -> None:
        """Load the model, and then alternate between the input queue and steps. This is the main thread."""
        self._input_queue.get()()
        threading.Thread(target=self._output.send_when_due, daemon=True).start()
        self._backend.send_text_to(self._output.put)
        loop = self._backend.loop
        while True:
            while not (loop.busy and self._input_queue.empty()):
                self._input_queue.get()()
            started = time.perf_counter()
            self._output.put(loop.step())
            self._busy_seconds += time.perf_counter() - started

    def _load(self, message: LoadModel) -> None:
        spec = message.spec
        threads = spec.settings.threads or machine.usable_cores()
        stamps, refusal = _stamps(spec), None
        try:
            loader = loader_for(spec, message.ceiling_bytes, message.held_gpu_bytes)
            self._output.send(MemoryEstimate(loader.least_bytes, loader.wanted, loader.gpu_needs))
            self._backend = loader.load(threads, self._granted_bytes.get(), self._report)
        except CorralError as error:
            refusal = LoadFailed(Failed.of(error))
        # Each file is opened several times, and the disk cache is keyed by its stamp. All must mean one version.
        if last_message := FilesChanged() if _stamps(spec) != stamps else refusal:
            self._output.send(last_message)
            os._exit(1)
        # A service manager sends this to the parent and its workers alike. The parent says when time is up.
        signal.signal(
            signal.SIGTERM, lambda *_: self._input_queue.put(partial(self._output.send, Terminating()))
        )
        gc.freeze()  # Otherwise a full collection would walk every module between two tokens.
        self._output.send(Loaded(self._backend.facts))

    def _report(self, fraction: float) -> None:
        self._output.send(LoadProgress(fraction))

    def _send_stats(self) -> None:
        self._output.send(replace(self._backend.loop.stats(), busy_seconds=self._busy_seconds))

    def _unload(self) -> None:
        self._backend.loop.close()
        os._exit(0)

    def _cancel(self, request_id: int) -> None:
        done = self._backend.loop.cancel(request_id) or Done(cancelled=True)
        # If the request has just ended by itself, its own last event goes first, and the parent ignores this one.
        self._output.put([(request_id, done)])

    def _unpack(self, request_id: int, tenant: str, parts: list[bytes]) -> None:
        """Unpack a request, and prepare it here or on a thread that may wait. This runs on a side thread."""
        with self._failing_alone(request_id):
            request = ipc.unpack_request(_joined(parts))
            if image_sources.has_remote_images(request):
                self._fetchers.submit(tenant, partial(self._prepare, request_id, request, fetches=True))
            else:
                self._prepare(request_id, request, fetches=False)

    def _prepare(self, request_id: int, request: Request, *, fetches: bool) -> None:
        """Turn a request into a job for the loop, or into its whole answer."""

        def is_cancelled() -> bool:
            if fetches:  # Waiting for one slow server after another would look like a hang.
                self._input_queue.put(partial(self._output.put, ()))
            return request_id not in self._preparing

        def prepare() -> None:
            with cancelled_when(is_cancelled):
                check_cancelled()
                job = self._backend.prepare(request)
                if isinstance(job, list):
                    self._input_queue.put(partial(self._start, request_id, job))
                else:
                    self._input_queue.put(
                        partial(self._start, request_id, self._backend.initial_events(job), job)
                    )

        with self._failing_alone(request_id):
            if _has_grammar(request):
                (self._fetching_compilers if fetches else self._compilers).call(prepare)
            else:
                prepare()

    @contextmanager
    def _failing_alone(self, request_id: int) -> Iterator[None]:
        """Make any error in the block the answer to one request."""
        try:
            yield
        except Cancelled:
            return
        except CorralError as error:
            failure = Failed.of(error)
        except RecursionError:
            failure = Failed.of(InvalidRequestError("The request is nested too deeply."))
        except BaseException as error:  # A bug, or a panic in Rust.
            failure = Failed.of(WorkerError(f"The request could not be prepared: {error!r}"))
        else:
            return
        self._input_queue.put(partial(self._start, request_id, [failure]))

    def _start(self, request_id: int, events: list[Event], job: object = None) -> None:
        """Send a request's first events, and queue its job unless they are the whole answer."""
        if request_id not in self._preparing:
            return
        self._preparing.discard(request_id)
        self._output.put((request_id, event) for event in events)
        if job is not None:
            self._backend.loop.start(request_id, job)


class OutputBuffer(logging.Handler):
    """Sends a worker's events and log entries to the parent, from any thread.

    Deltas that closely follow others are held, and `send_when_due` sends them in one message, usually while the main
    thread waits for the model. A request's first and last events go at once, and take no other request's along.
    """

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self._pipe = pipe
        self._guard = threading.RLock()
        self._has_held = threading.Condition(self._guard)
        self._held: dict[int, list[Event]] = {}
        self._opening: dict[int, int] = {}
        """For each reply that is just starting, the number of further deltas that go out at once."""
        self._sent_at = 0.0
        """When all that was held last went out."""

    def put(self, events: Iterable[tuple[int, Event]]) -> None:
        """Send or hold a step's events. Steps without events still give the parent a heartbeat."""
        with self._guard:
            was_empty, urgent = not self._held, set()
            for request_id, event in events:
                self._held.setdefault(request_id, []).append(event)
                opening = self._opening.pop(request_id, 0)
                if opening or not isinstance(event, Delta):
                    urgent.add(request_id)
                if isinstance(event, Started):
                    self._opening[request_id] = _OPENING_DELTAS
                elif isinstance(event, Delta) and opening > 1:
                    self._opening[request_id] = opening - 1
            if time.monotonic() - self._sent_at > (_COALESCE_SECONDS if self._held else _HEARTBEAT_SECONDS):
                self._send_held()
            elif urgent:
                self.send(Events({request_id: self._held.pop(request_id) for request_id in urgent}))
            if was_empty and self._held:
                self._has_held.notify()

    def send_when_due(self) -> NoReturn:
        """Send what is held once it has waited long enough, however long the current step is. This is a thread."""
        with self._guard:
            while True:
                self._has_held.wait_for(lambda: self._held)
                if (seconds := self._sent_at + _COALESCE_SECONDS - time.monotonic()) > 0:
                    self._has_held.wait(seconds)
                else:
                    self._send_held()

    def _send_held(self) -> None:
        held, self._held, self._sent_at = self._held, {}, time.monotonic()
        self.send(Events(held))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Log(record.levelno, record.getMessage().encode(errors="replace").decode()))

    def send(self, message: Message) -> None:
        with self._guard:
            ipc.write(self._pipe, message)


def _joined(parts: list[bytes]) -> bytes:
    """Join the parts and free them. CPython lets other threads run during a large join."""
    whole = b"".join(parts)
    parts.clear()
    return whole


def _stamps(spec: LoadSpec) -> list[object]:
    """Identify the present version of each of a model's files. The loader reports one that is missing."""
    stamps: list[object] = []
    for path in spec.files:
        with suppress(OSError):
            stamps.append(persistent_stamp(path))
    return stamps


def _has_grammar(request: Request) -> bool:
    """Tell whether preparing a request compiles a grammar that its caller wrote."""
    match request:
        case Generate(prompts, options):
            if options.json_schema or options.grammar or options.regex or options.choices:
                return True
        case Tokenize(prompt) | Render(prompt):
            prompts = [prompt]
        case _:
            return False
    return any(isinstance(prompt, Chat) and prompt.options.tools for prompt in prompts)


def _exit_with(parent: int) -> None:
    """Exit when the parent dies. The pipe does not show that if the parent has forked."""
    while os.getppid() == parent:
        time.sleep(1)
    _exit_as_orphan()


def _exit_as_orphan() -> NoReturn:
    """Exit at once, with an external backend's process. The main thread may be deep in native code."""
    system.end_group(os.getpid())
    os._exit(0)


def _exit_on(error: BaseException | None) -> NoReturn:
    """End the process, since one of its threads has died. The parent then fails its requests and starts another."""
    try:
        traceback.print_exception(error)
    finally:
        os._exit(1)


def main() -> None:
    # Standard output becomes the log, so that nothing a library prints can land among the messages.
    worker = Worker(os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda death: _exit_on(death.exc_value)
    threading.Thread(target=worker.listen, args=[ipc.read(sys.stdin.buffer)], daemon=True).start()
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
    try:
        worker.run()
    except BaseException as error:
        _exit_on(error)


if __name__ == "__main__":
    main()
