"""Errors in llama-server's shape."""

from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.core.errors import ContextOverflowError

ERROR_PATHS = (
    *("/completion", "/infill", "/tokenize", "/detokenize", "/apply-template", "/props", "/embedding"),
    *("/rerank", "/v1/reranking", "/lora-adapters", "/slots", "/v1/health"),
)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


def error_body(error: HttpError) -> Json:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    body = {"code": error.status, "message": str(error), "type": kind}
    return {"error": body | (_too_long(error.overflow) if error.overflow else {})}


def _too_long(error: ContextOverflowError) -> Json:
    """Clients know this error by its words."""
    usual = f"request ({error.tokens} tokens) exceeds the available context size ({error.context} tokens)."
    sizes = {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
    return {"type": "exceed_context_size_error", "message": f"{usual} {error}", **sizes}
