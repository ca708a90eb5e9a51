"""The keys that a running server accepts."""

import hashlib
import hmac
import logging
from collections.abc import Iterable
from pathlib import Path

from corral.core.errors import CorralError
from corral.core.keys import KeyFile, digest
from corral.core.stamps import cache_key
from corral.server.context import Caller

log = logging.getLogger(__name__)


class Keyring:
    """Once it has needed a key it always does, so revoking the last one or losing the file opens nothing."""

    def __init__(self, given: Iterable[str], path: Path | None) -> None:
        self._given = {digest(key.encode()): _unnamed(key) for key in given}
        self._file = KeyFile(path) if path else None
        self._stamp = cache_key(path) if path else None
        self._callers = self._given | self._named()
        self._locked = bool(self._given or self._stamp)

    def is_locked(self) -> bool:
        """Also takes up any change to the file."""
        if self._file and (stamp := cache_key(self._file.path)) != self._stamp:
            self._stamp, self._locked = stamp, True
            try:
                self._callers = self._given | self._named()
            except CorralError as error:
                self._callers = self._given
                log.error("%s Until then, no named key works.", error)
        return self._locked

    def holder(self, key: bytes) -> Caller | None:
        sent = digest(key)
        found = [caller for known, caller in self._callers.items() if hmac.compare_digest(known, sent)]
        return found[0] if found else None

    def _named(self) -> dict[str, Caller]:
        keys = self._file.read() if self._file else []
        return {key.sha256: Caller(key.name, key.tenant, key.admin) for key in keys}


def _unnamed(key: str) -> Caller:
    """Its name must outlast a restart, for the disk cache, and shows in logs. So the hash is slow and short."""
    name = "api-key:" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"corral tenant", 50_000).hex()[:8]
    return Caller(name, name, admin=True)
