"""Keeps foreign web pages from driving the server through a visitor's browser."""

import ipaddress
import shlex
import socket
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from corral.apis.common.errors import HttpError
from corral.config.server import AuthConfig
from corral.server.warnings import log_once

# Nobody can register these, and so nobody can point one first at a page and then at this machine.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")
# Desktop programs that are built on a browser. No web page can have such an origin.
_PROGRAMS = ("app://", "tauri://", "vscode-file://", "vscode-webview://")
_SHOWN_CHARACTERS = 200


class OriginCheck:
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
    """Whether only this machine can reach a server that listens there."""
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
    """Quoted for a shell, since the operator will paste it into one."""
    return shlex.quote(text[:_SHOWN_CHARACTERS].encode("unicode_escape").decode())


def _refusal(message: str) -> HttpError:
    log_once(message)  # A browser does not show a page why it was refused.
    return HttpError(403, message)
