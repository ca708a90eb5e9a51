"""Errors in KoboldAI's shape."""

from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError

ERROR_PATHS = ("/api/v1", "/api/latest", "/api/extra", "/api/admin", "/sdapi")

_TYPES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    429: "service_unavailable",
    501: "not_implemented",
    503: "service_unavailable",
}


def error_body(error: HttpError) -> Json:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "bad_input")
    return {"detail": {"msg": str(error), "type": kind}}
