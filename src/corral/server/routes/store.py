"""Corral's own routes under /corral that find, download and remove models."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from corral.apis.common.errors import HttpError
from corral.catalog import Catalog
from corral.config.base import ConfigModel
from corral.core.errors import DownloadError, InvalidRequestError, ModelNotFoundError
from corral.server.pulls import refuse_to_wait
from corral.server.serving import Admin, Ready
from corral.server.sse import json_response

router = APIRouter(prefix="/corral")

# A hub that hangs holds up these threads alone, and not the event loop's few.
_searches = ThreadPoolExecutor(4, "corral-search")


class StoreRequest(ConfigModel):
    """A model in the store, or one that is to be."""

    model: str = Field(min_length=1, max_length=400)


@router.get("/search", dependencies=[Admin])
async def search(
    words: Annotated[str, Query(max_length=200)], _: Ready, limit: Annotated[int, Query(ge=1, le=50)] = 10
) -> Response:
    """Find GGUF models on Hugging Face, as `corral search` does."""

    def find() -> object:
        from corral.client.search import search  # It imports huggingface_hub, which is slow.

        return search(words, limit)

    try:
        return json_response({"results": await asyncio.wrap_future(_searches.submit(find))})
    except DownloadError as error:  # The fault is the hub's, and clients repeat a request that gets a 500.
        raise HttpError(424, str(error), "hub_failed") from error


@router.get("/pulls")
async def list_pulls(serving: Ready) -> Response:
    """List the downloads that are running, have stopped or failed, or have just finished.

    Only an admin sees any, since their names and errors tell of private repositories and of the hub's address.
    """
    pulls = await asyncio.to_thread(serving.state.pulls.statuses) if serving.may_change_models else []
    return json_response({"pulls": pulls})


@router.post("/pull", dependencies=[Admin])
async def pull(body: StoreRequest, serving: Ready) -> Response:
    """Start or resume a download. The answer comes at once, and the download goes on without its client."""
    return json_response(await asyncio.to_thread(serving.state.pulls.start, body.model))


@router.post("/pull/stop", dependencies=[Admin])
async def stop_pull(body: StoreRequest, serving: Ready) -> Response:
    """Stop a download, and keep its files to resume from."""
    stopped = await asyncio.to_thread(serving.state.pulls.stop, body.model)
    return json_response({"model": body.model, "stopped": stopped})


@router.post("/pull/discard", dependencies=[Admin])
async def discard_pull(body: StoreRequest, serving: Ready) -> Response:
    """Stop a download, and delete its files."""
    freed_bytes = await asyncio.to_thread(serving.state.pulls.discard, body.model)
    return json_response({"model": body.model, "freed_bytes": freed_bytes})


@router.post("/remove", dependencies=[Admin])
async def remove(body: StoreRequest, serving: Ready) -> Response:
    """Unload and delete a model that Corral stored or created, as `corral rm` does."""
    name = body.model
    await asyncio.to_thread(_check_is_stored, serving.engine.catalog, name)
    return json_response({"model": name, "freed_bytes": await serving.remove(name, refuse_to_wait(name))})


def _check_is_stored(catalog: Catalog, name: str) -> None:
    """Refuse any but the listed name of a model of Corral's own, so that a client's text is never read as a path."""
    info = next((info for info in catalog.list() if info.name == name), None)
    if not info:
        raise ModelNotFoundError(f"No stored model is named {name!r}; GET /corral/catalog lists the names.")
    if not info.stored:
        raise InvalidRequestError(
            f"{name} is a file of your own; Corral deletes only what it pulled or created."
        )
