"""LocalAI's own routes, and the other paths at which it and other servers have OpenAI's."""

from fastapi import APIRouter, Response

from corral.apis import localai
from corral.apis.openai.protocol import CompletionRequest, EmbeddingRequest
from corral.server.errors import not_offered
from corral.server.routes import llamaserver, openai, responses
from corral.server.serving import Ready

router = APIRouter()

router.post("/chat/completions")(openai.chat)
router.post("/chat/completions/input_tokens")(openai.count_tokens)
router.post("/responses")(responses.respond)
router.get("/models")(openai.list_models)
router.post("/v1/tokenize")(llamaserver.tokenize)
router.post("/v2/rerank")(openai.rerank)  # Cohere's path.


@router.post("/v1/engines/{model:path}/completions")
async def complete_with(model: str, body: CompletionRequest, serving: Ready) -> Response:
    return await openai.complete(body.model_copy(update={"model": model}), serving)


@router.post("/v1/engines/{model:path}/embeddings")
async def embed_with(model: str, body: EmbeddingRequest, serving: Ready) -> Response:
    return await openai.embed(body.model_copy(update={"model": model}), serving)


@router.post("/v1/edits")
@router.post("/edits")
async def edit(body: localai.EditRequest, serving: Ready) -> Response:
    return await serving.answer(body, localai.translate)


@router.get("/healthz")
async def is_alive() -> Response:
    """Answer 200, also while the models load."""
    return Response()


@router.get("/readyz")
async def is_ready(_: Ready) -> Response:
    return Response()


_NO_GALLERY = "Corral has no model gallery. Fetch a model with `corral pull owner/repo`."
not_offered(router, "GET", "/models/available", _NO_GALLERY)
not_offered(router, "POST", "/models/apply", _NO_GALLERY)
not_offered(router, "POST", "/v1/images/{rest:path}", "Corral does not make images.")
