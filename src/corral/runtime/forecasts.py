"""Asks a worker what a load would take, and ends it before it reads any weights."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from corral.config.load_spec import Loading
from corral.core import errors
from corral.core.model_info import Forecast
from corral.runtime.ipc import Load, Measured, Message, Refused
from corral.runtime.worker_handle import Worker


@contextmanager
def forecasting(loading: Loading, ceiling_bytes: int) -> Iterator[Future[Forecast]]:
    """The worker holds no place in the rota, so nothing is unloaded for it. Leaving ends it."""
    answer: Future[Forecast] = Future()
    answer.set_running_or_notify_cancel()  # Only the worker's reading thread settles it.

    def hear(message: Message) -> None:
        match message:
            case Measured(_, forecast):
                answer.set_result(forecast)
            case Refused(failure):
                answer.set_exception(errors.by_name(failure.error)(failure.message))

    def ended(how: str) -> None:
        if not answer.done():
            answer.set_exception(errors.WorkerError(f"The process that measured the model ended ({how})."))

    worker = Worker(hear, ended)
    try:
        worker.send(Load(loading, ceiling_bytes))
        yield answer
    finally:
        worker.process.kill()
