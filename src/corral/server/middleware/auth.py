"""Decides from a request's path and headers who sent it, or that it is refused."""

from collections.abc import Mapping
from pathlib import Path

from corral.config.server import AuthConfig, RequestLimits
from corral.core import keys
from corral.core.errors import InvalidRequestError
from corral.server.access.keyring import Keyring
from corral.server.access.sites import OriginCheck, is_loopback
from corral.server.context import OPERATOR, STRANGER, Caller
from corral.server.errors import NoKeyError

HEALTH_PATHS = {"/health", "/healthz", "/readyz", "/v1/health"}
_OPEN_PATHS = {"/", *HEALTH_PATHS}
_PAGE_FILES = "/page/"
# Anthropic's, Azure's and LocalAI's. The others use Authorization.
_KEY_HEADERS = (b"x-api-key", b"api-key", b"xi-api-key")


class AccessPolicy:
    def __init__(
        self,
        access: AuthConfig | None = None,
        limits: RequestLimits | None = None,
        address: str = "127.0.0.1",
        home: Path | None = None,
    ) -> None:
        """`address` is the one to listen on, and `home` holds the named keys unless `access` says where they are."""
        access = access or AuthConfig()
        self.limits = limits or RequestLimits()
        named = access.keys_file and access.keys_file.expanduser().absolute()
        if named and not named.exists():
            raise InvalidRequestError(f"{named} does not exist. `corral keys add NAME --keys-file` makes it.")
        self._keys = Keyring(access.api_key, named or (home and home / keys.FILE_NAME))
        self._sites = OriginCheck(access, address)
        self._is_exposed = not is_loopback(address)
        if self._is_exposed and not (self._keys.is_locked() or access.allow_keyless):
            raise InvalidRequestError(
                f"On {address or 'every address'}, anyone who reaches the port could use this server. "
                "Give --api-key KEY, run `corral keys add NAME`, or accept that with --allow-keyless."
            )

    def check_site(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        # People reach a shared server by names that it cannot know, and there the key stops a foreign page.
        if not (self._is_exposed and self._keys.is_locked()):
            self._sites.check_host(headers.get(b"host", b""))
        if b"origin" in headers or not _is_open(method, path):  # Any site may link to the page.
            self._sites.check_origin(headers)

    def identify(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> Caller:
        if not self._keys.is_locked():
            return OPERATOR
        sent = _keys_in(headers)
        if holder := next(filter(None, map(self._keys.holder, sent)), None):
            return holder
        has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
        if _is_open(method, path) and not has_body:
            return STRANGER
        raise NoKeyError(was_sent=bool(sent))


def _is_open(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in _OPEN_PATHS or path.startswith(_PAGE_FILES))


def _keys_in(headers: Mapping[bytes, bytes]) -> list[bytes]:
    """Some clients fill one header with a placeholder, and put the key in another."""
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    sent = [key if scheme.lower() == b"bearer" else b"", *(headers.get(name, b"") for name in _KEY_HEADERS)]
    return [key.strip() for key in sent if key]
