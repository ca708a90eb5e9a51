"""Who sent the request that is being answered."""

from contextvars import ContextVar
from dataclasses import dataclass

from fastapi import Depends, Request

from corral.apis.common.errors import HttpError


@dataclass(frozen=True)
class Caller:
    name: str
    """Its key's."""
    tenant: str
    admin: bool


OPERATOR = Caller("", "", admin=True)
"""Everybody, on a server without keys; and the server itself."""
STRANGER = Caller("", "", admin=False)
"""On a route that needs no key."""

current: ContextVar[Caller] = ContextVar("caller", default=OPERATOR)


def caller() -> Caller:
    return current.get()


def require_admin(action: str) -> None:
    if not caller().admin:
        message = f"{action} needs an admin key. The operator makes one with `corral keys add NAME --admin`."
        raise HttpError(403, message, "admin_key_required")


async def _changes_models(request: Request) -> None:
    request.app.state.service.check_model_change()


Admin = Depends(_changes_models)
"""Among a route's `dependencies`."""
