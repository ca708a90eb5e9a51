"""Authentication: decides from its path and headers who sent a request, or that it is refused."""

import hashlib
import hmac
import ipaddress
import logging
import shlex
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from corral.apis.common.errors import HttpError
from corral.apis.common.stream import log_once
from corral.config.server import AuthConfig, RequestLimits
from corral.core import keys
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.files import cache_key
from corral.core.keys import KeyFile, digest
from corral.server.caller import OPERATOR, STRANGER, Caller
from corral.server.errors import NoKeyError
from corral.server.middleware.limits import BodyLimiter

log = logging.getLogger(__name__)

# Nobody can register these domains, so nobody can use one for DNS rebinding.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")
# These are the origins of desktop programs that are built on a browser. No web page can have such an origin.
_PROGRAMS = ("app://", "tauri://", "vscode-file://", "vscode-webview://")
_SHOWN_CHARACTERS = 200

HEALTH_PATHS = {"/health", "/healthz", "/readyz", "/v1/health"}
_OPEN_PATHS = {"/", *HEALTH_PATHS}
_PAGE_FILES = "/page/"
# These are Anthropic's, Azure's and LocalAI's headers for a key. The other APIs use Authorization.
_KEY_HEADERS = (b"x-api-key", b"api-key", b"xi-api-key")

Refuse = Callable[[Request, Exception], Awaitable[Response]]
"""Makes the response for an error, in the shape of the request's API."""


class AccessPolicy:
    """The rules for who may call the server: its keys, and the hosts and origins that it accepts."""

    def __init__(
        self,
        access: AuthConfig | None = None,
        limits: RequestLimits | None = None,
        address: str = "127.0.0.1",
        home: Path | None = None,
    ) -> None:
        """Refuse to be open to the network with no key.

        `address` is the one to listen on, and `home` holds the named keys unless `access` says where they are.
        """
        access = access or AuthConfig()
        self.limits = limits or RequestLimits()
        named = access.keys_file and access.keys_file.expanduser().absolute()
        if named and not named.exists():
            raise InvalidRequestError(f"{named} does not exist. `corral keys add NAME --keys-file` makes it.")
        self._keys = Keyring(access.api_key, named or (home and home / keys.FILE_NAME))
        self._origin_check = OriginCheck(access, address)
        self._is_exposed = not is_loopback(address)
        if self._is_exposed and not (self._keys.is_locked() or access.allow_keyless):
            raise InvalidRequestError(
                f"On {address or 'every address'}, anyone who reaches the port could use this server. "
                "Give --api-key KEY, run `corral keys add NAME`, or accept that with --allow-keyless."
            )

    def check_site(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Refuse a request whose Host or Origin shows that a foreign web page sent it."""
        # People reach a shared server by names that it cannot know, and there the key stops a foreign page.
        if not (self._is_exposed and self._keys.is_locked()):
            self._origin_check.check_host(headers.get(b"host", b""))
        if b"origin" in headers or not _is_open(method, path):  # Any site may link to the page.
            self._origin_check.check_origin(headers)

    def identify(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> Caller:
        """Return the holder of a request's key, or refuse the request if it needs one."""
        if not self._keys.is_locked():
            return OPERATOR
        sent = _keys_in(headers)
        if holder := next(filter(None, map(self._keys.holder, sent)), None):
            return holder
        has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
        if _is_open(method, path) and not has_body:
            return STRANGER
        raise NoKeyError(was_sent=bool(sent))


class AuthMiddleware:
    """Checks the origin, the key and the size of every request, and puts its `Caller` in the ASGI scope.

    It wraps nothing around the response, unless a browser needs CORS.
    """

    def __init__(self, app: ASGIApp, policy: AccessPolicy, refuse: Refuse) -> None:
        self._app, self._policy, self._refuse = app, policy, refuse
        self._held_bytes: Counter[str] = Counter()
        # The policy has checked the origin before this runs. A browser's preflight carries no key, and ends here.
        self._with_cors = CORSMiddleware(
            self._admit,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        try:
            self._policy.check_site(scope["method"], scope["path"], headers)
        except HttpError as error:
            await self._reject(error, scope, receive, send)
        else:
            await (self._with_cors if b"origin" in headers else self._admit)(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            caller = scope["caller"] = self._policy.identify(scope["method"], scope["path"], headers)
        except HttpError as error:
            await self._reject(error, scope, receive, send)
            return
        limiter = BodyLimiter(receive, self._policy.limits, self._held_bytes, caller.tenant)
        try:
            scope["trace"].body_bytes = await limiter.read(int(headers.get(b"content-length", 0)))
        except HttpError as error:
            await self._reject(error, scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, limiter.replay, send)
        finally:
            limiter.release()

    async def _reject(self, error: HttpError, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._refuse(Request(scope), error)
        await response(scope, receive, send)


def _is_open(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in _OPEN_PATHS or path.startswith(_PAGE_FILES))


def _keys_in(headers: Mapping[bytes, bytes]) -> list[bytes]:
    """List every key in the headers. Some clients fill one header with a placeholder, and put the key in another."""
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    sent = [key if scheme.lower() == b"bearer" else b"", *(headers.get(name, b"") for name in _KEY_HEADERS)]
    return [key.strip() for key in sent if key]


class Keyring:
    """The keys that a running server accepts.

    Once the server has needed a key it always does, so revoking the last one or losing the file opens nothing.
    """

    def __init__(self, given: Iterable[str], path: Path | None) -> None:
        self._given = {digest(key.encode()): _unnamed(key) for key in given}
        self._file = KeyFile(path) if path else None
        self._stamp = cache_key(path) if path else None
        self._callers = self._given | self._named()
        self._locked = bool(self._given or self._stamp)
        self._problem = ""

    def is_locked(self) -> bool:
        """Tell whether requests need a key, after taking up any change to the key file."""
        # A file that could not be read is tried again, since the cause may not lie in the file.
        if self._file and ((stamp := cache_key(self._file.path)) != self._stamp or self._problem):
            self._stamp, self._locked = stamp, True
            try:
                self._callers, self._problem = self._given | self._named(), ""
            except CorralError as error:
                if str(error) != self._problem:
                    log.error("%s Until then, no named key works.", error)
                self._callers, self._problem = self._given, str(error)
        return self._locked

    def holder(self, key: bytes) -> Caller | None:
        """Find the holder of a key, in constant time."""
        sent = digest(key)
        found = [caller for known, caller in self._callers.items() if hmac.compare_digest(known, sent)]
        return found[0] if found else None

    def _named(self) -> dict[str, Caller]:
        keys = self._file.read() if self._file else []
        return {key.sha256: Caller(key.name, key.tenant, key.admin) for key in keys}


def _unnamed(key: str) -> Caller:
    """Make the caller for a key that was given by flag.

    Its name must outlast a restart, for the disk cache, and it shows in logs. So the hash is slow and short.
    """
    name = "api-key:" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"corral tenant", 50_000).hex()[:8]
    return Caller(name, name, admin=True)


class OriginCheck:
    """Keeps foreign web pages from driving the server through a visitor's browser."""

    def __init__(self, access: AuthConfig, address: str) -> None:
        self._origins = access.allow_origin
        self._hosts = (*access.allow_host, address.lower(), socket.gethostname().lower())
        self.check_host = lru_cache(maxsize=16)(self._check_host)

    def _check_host(self, header: bytes) -> None:
        name = _without_port(header.decode("latin-1").lower())
        is_private = "." not in name or name.endswith(_PRIVATE_DOMAINS) or _address(name)
        if not (is_private or _matches(name, self._hosts)):
            shown = _shown(name)
            raise _refusal(
                f"This server does not go by the name {shown}. Start it with --allow-host {shown}."
            )

    def check_origin(self, headers: Mapping[bytes, bytes]) -> None:
        if b"origin" not in headers:
            # A page's images and scripts are fetched with no Origin.
            if headers.get(b"sec-fetch-site") == b"cross-site":
                raise _refusal(
                    "Another site may not link to this route. Call it with fetch and --allow-origin."
                )
            return
        origin = headers[b"origin"].decode("latin-1").lower()
        site = origin.partition("://")[2]
        is_own = site and site == headers.get(b"host", b"").decode("latin-1").lower()
        is_local = origin.startswith(_PROGRAMS) or _is_this_machine(_without_port(site))
        if not (is_own or is_local or _matches(origin, self._origins)):
            shown = _shown(origin)
            raise _refusal(
                f"Pages from {shown} may not call this server. Start it with --allow-origin {shown}."
            )


def is_loopback(address: str) -> bool:
    """Tell whether only this machine can reach a server that listens on this address."""
    try:
        found = socket.getaddrinfo(address or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        return True  # Nothing can listen there, as the listener will say.
    return all(_is_this_machine(str(place[0])) for *_, place in found)


def _is_this_machine(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _without_port(site: str) -> str:
    return site[1:].partition("]")[0] if site.startswith("[") else site.partition(":")[0].rstrip(".")


def _matches(text: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(text, pattern.replace("[", "[[]")) for pattern in patterns)


def _shown(text: str) -> str:
    """Quote a name for a shell, since the operator will paste it into one."""
    return shlex.quote(text[:_SHOWN_CHARACTERS].encode("unicode_escape").decode())


def _refusal(message: str) -> HttpError:
    log_once(message)  # A browser does not show a page why it was refused.
    return HttpError(403, message)
