"""The sender of an HTTP request, as its API key identifies it."""

from dataclasses import dataclass

from corral.apis.common.errors import HttpError


@dataclass(frozen=True)
class Caller:
    """The holder of an API key."""

    name: str
    """The name of the key."""
    tenant: str
    admin: bool

    def require_admin(self, action: str) -> None:
        """Refuse `action` with a 403, unless the caller has an admin key."""
        if not self.admin:
            message = (
                f"{action} needs an admin key. The operator makes one with `corral keys add NAME --admin`."
            )
            raise HttpError(403, message, "admin_key_required")


OPERATOR = Caller("", "", admin=True)
"""Every caller of a server that has no keys."""
STRANGER = Caller("", "", admin=False)
"""A caller with no key, on a route that needs none."""
