"""Fetches a model from Hugging Face, and tells of the progress."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.ollama.models import digest
from corral.catalog import Step, names
from corral.catalog.hub.source import repository_source
from corral.client.async_engine import AsyncEngine
from corral.core.errors import CorralError, ModelNotFoundError
from corral.server.ollama import listing
from corral.server.ollama.errors import error_body

_SECONDS_BETWEEN_LINES = 0.1


class _AbandonedError(Exception):
    """The client has left."""


async def wanted(engine: AsyncEngine, name: str) -> str | None:
    """What to fetch. None if the model is here: apps pull theirs each time that they start."""
    with suppress(ModelNotFoundError):
        listed = await asyncio.to_thread(listing.named, engine, name)
        # Its file may name weights that are not here yet. Fetching reports any other problem.
        return listed.name if listed.problem else None
    repository = names.on_hub(name)
    if not repository_source(repository) or repository.startswith("library/"):
        raise ModelNotFoundError(
            f"Corral pulls from Hugging Face, not from Ollama's registry. For {name[:200]!r}, pull a GGUF version as "
            "hf.co/owner/repo:quant, or serve what Ollama has stored with --models-dir ~/.ollama/models."
        )
    return repository


async def progress(engine: AsyncEngine, name: str | None) -> AsyncIterator[Json]:
    if name:
        yield {"status": "pulling manifest"}
        async for step in _steps(engine, name):
            yield _line(step)
    yield {"status": "success"}


async def framed(lines: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    try:
        async for line in lines:
            yield encoding.line(line)
    except CorralError as error:
        yield encoding.line(error_body(HttpError.of(error)))


async def _steps(engine: AsyncEngine, name: str) -> AsyncIterator[Step]:
    """Leaving stops the download, which the next pull resumes."""
    steps: list[Step] = []
    left = threading.Event()

    def report(step: Step) -> None:
        if left.is_set():
            raise _AbandonedError
        steps.append(step)

    def fetch() -> None:
        with suppress(_AbandonedError):
            engine.catalog.find(name, download=True, progress=report)
            engine.refresh()

    # Not one of the loop's few threads, which some long downloads would use up.
    thread = ThreadPoolExecutor(1, "corral-pull")
    fetching = asyncio.wrap_future(thread.submit(fetch))
    thread.shutdown(wait=False)
    try:
        while steps or not fetching.done():
            await asyncio.wait([fetching], timeout=_SECONDS_BETWEEN_LINES)
            news = steps[:]
            del steps[: len(news)]
            for step in {step.action: step for step in news}.values():
                yield step
        fetching.result()
    finally:
        left.set()
        fetching.cancel()


def _line(step: Step) -> Json:
    """Clients draw one bar for each digest."""
    if not step.total_bytes:
        return {"status": step.action}
    bar = digest(step.model, step.action)
    return {
        "status": f"pulling {bar[:12]}" if step.action == "downloading" else step.action,
        "digest": f"sha256:{bar}",
        "total": step.total_bytes,
        "completed": step.done_bytes,
    }
