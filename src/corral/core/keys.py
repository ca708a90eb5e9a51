"""The file of named API keys, which `corral keys` writes and the server reads.

The file holds only the keys' hashes. Writers take a lock and replace it atomically, so a reader needs no lock.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from corral.core import system
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.files import atomic_write

FILE_NAME = "keys.json"
_NAME = r"\A[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}\Z"
_Name = Annotated[str, msgspec.Meta(pattern=_NAME)]


class Key(msgspec.Struct, frozen=True):
    """The stored record of one API key."""

    name: _Name
    tenant: _Name
    admin: bool
    created: int
    """Unix time, in seconds."""
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class _KeyFileContent(msgspec.Struct):
    version: Literal[1]
    keys: list[Key]


def digest(key: bytes) -> str:
    """Hash an API key. A stored key is 256 random bits, so a slow password hash would add no safety."""
    return hashlib.sha256(key).hexdigest()


class KeyFile:
    """Lists, adds and revokes the API keys in one file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[Key]:
        """Return the keys' records. A missing file has none; a damaged or unreadable one is an error."""
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=_KeyFileContent).keys
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CorralError(f"{self.path} cannot be read ({error.strerror}). Check its rights.") from None
        except ValueError as error:
            remedy = "Restore it, or delete it and add the keys again."
            raise CorralError(f"{self.path} is damaged or from a newer Corral ({error}). {remedy}") from None

    def add(self, name: str, *, tenant: str | None = None, admin: bool = False) -> str:
        """Create a key and return its secret, which cannot be recovered later. `tenant` defaults to `name`."""
        tenant = name if tenant is None else tenant
        for word in (name, tenant):
            if not re.match(_NAME, word):
                raise InvalidRequestError(f"{word!r} is not a name. Use up to 64 letters, digits and _.@-")
        secret = "corral-" + secrets.token_urlsafe(32)
        with self._editing() as keys:
            if any(key.name == name for key in keys):
                raise InvalidRequestError(f"There is a key named {name}. Revoke it, or choose another name.")
            keys.append(Key(name, tenant, admin, int(time.time()), digest(secret.encode())))
        return secret

    def revoke(self, name: str) -> None:
        with self._editing() as keys:
            if all(key.name != name for key in keys):
                raise InvalidRequestError(f"No key is named {name!r}. `corral keys list` shows them.")
            keys[:] = [key for key in keys if key.name != name]

    @contextmanager
    def _editing(self) -> Iterator[list[Key]]:
        """Yield the keys under the writers' lock, and save the list as the block leaves it."""
        from filelock import FileLock

        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            yield (keys := self.read())
            _write(path, msgspec.json.format(msgspec.json.encode(_KeyFileContent(1, keys))) + b"\n")


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path, mode=0o600, durable=True, under_lock=True) as file:
        file.write(content)
        # The service's own user must still be able to read the file.
        system.keep_owner(file.fileno(), like=path if path.exists() else path.parent)
