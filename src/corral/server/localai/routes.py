"""LocalAI's own routes, and its other paths for OpenAI's."""

from fastapi import APIRouter, Response

from corral.server.failures import HttpError
from corral.server.llamaserver import routes as llamaserver
from corral.server.localai import edits
from corral.server.openai import routes as openai
from corral.server.openai.bodies import CompletionBody, EmbeddingBody
from corral.server.responses import routes as responses
from corral.server.service import Ready

router = APIRouter()

router.post("/chat/completions")(openai.chat)
router.post("/responses")(responses.respond)
router.get("/models")(openai.list_models)
router.post("/v1/tokenize")(llamaserver.tokenize)


@router.post("/v1/engines/{model:path}/completions")
async def complete_with(model: str, body: CompletionBody, service: Ready) -> Response:
    return await openai.complete(body.model_copy(update={"model": model}), service)


@router.post("/v1/engines/{model:path}/embeddings")
async def embed_with(model: str, body: EmbeddingBody, service: Ready) -> Response:
    return await openai.embed(body.model_copy(update={"model": model}), service)


@router.post("/v1/edits")
@router.post("/edits")
async def edit(body: edits.EditBody, service: Ready) -> Response:
    return await service.answer(body, edits.translate)


@router.get("/healthz")
async def is_alive() -> Response:
    """200 also while the models load."""
    return Response()


@router.get("/readyz")
async def is_ready(_: Ready) -> Response:
    return Response()


@router.get("/models/available", include_in_schema=False)
@router.post("/models/apply", include_in_schema=False)
async def refuse_gallery() -> Response:
    raise HttpError(501, "Corral has no model gallery. Fetch a model with `corral pull owner/repo`.")


@router.post("/v1/images/{rest:path}", include_in_schema=False)
async def refuse_images() -> Response:
    raise HttpError(501, "Corral does not make images.")
