"""Asks a worker what a load would take, and ends it before it reads any weights."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from corral.config.load_spec import LoadSpec
from corral.core import errors
from corral.core.model_info import Forecast
from corral.runtime.ipc import LoadFailed, LoadModel, MemoryEstimate, Message
from corral.runtime.worker_handle import WorkerProcess


@contextmanager
def forecasting(loading: LoadSpec, ceiling_bytes: int) -> Iterator[Future[Forecast]]:
    """The worker holds no place in the rota, so nothing is unloaded for it. Leaving ends it."""
    answer: Future[Forecast] = Future()
    answer.set_running_or_notify_cancel()  # Only the worker's reading thread settles it.

    def hear(message: Message) -> None:
        match message:
            case MemoryEstimate(_, forecast):
                answer.set_result(forecast)
            case LoadFailed(failure):
                answer.set_exception(errors.by_name(failure.error)(failure.message))

    def ended(how: str) -> None:
        if not answer.done():
            answer.set_exception(errors.WorkerError(f"The process that measured the model ended ({how})."))

    worker = WorkerProcess(hear, ended)
    try:
        worker.send(LoadModel(loading, ceiling_bytes))
        yield answer
    finally:
        worker.process.kill()
