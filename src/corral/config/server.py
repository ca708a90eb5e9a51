"""Where a server listens, who may use it, and how much one request or one tenant may ask of it."""

import os
import re
from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, field_validator

from corral.config.base import ConfigModel
from corral.config.values import PathAsStr
from corral.core.units import Duration

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]*")
_HOST = re.compile(r"[\w.*-]+")


class ListenConfig(ConfigModel):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key."""

    port: int = Field(default=8080, ge=0, le=65535)
    """0: any free one."""

    drain_seconds: float = Field(default=5, ge=0, le=86_400)
    """How long running requests may go on after SIGTERM or Ctrl-C."""


class AuthConfig(ConfigModel):
    api_key: tuple[str, ...] = Field(default=(), repr=False)
    """An admin key that clients must send. May be repeated. `corral keys` makes named ones."""

    keys_file: Path | None = None
    """The file of named keys. Default: keys.json in Corral's home."""

    allow_keyless: bool = False
    """Listen beyond loopback with no key. Whoever reaches the port can then use and change the models."""

    allow_origin: tuple[str, ...] = ()
    """A web page that may call the server, such as https://chat.example.com. * is a wildcard. May be repeated."""

    allow_host: tuple[str, ...] = ()
    """A domain name by which the server is reached, as behind a proxy. * is a wildcard. May be repeated."""

    share_cache: bool = False
    """Let tenants reuse each other's prompts, images and drafts. One can then test what another sent."""

    @field_validator("api_key")
    @classmethod
    def _fit_in_a_header(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise ValueError("must be printable ASCII with no spaces, and not empty")
        return keys

    @field_validator("allow_origin")
    @classmethod
    def _as_browsers_send_them(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(
            origin.lower().removesuffix("/") if "://" in origin[:-1] else origin for origin in given
        )
        if not all(map(_ORIGIN.fullmatch, origins)):
            raise ValueError(
                "must be a scheme and a host with no path, such as https://chat.example.com, or *"
            )
        return origins

    @field_validator("allow_host")
    @classmethod
    def _names_alone(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(_HOST.fullmatch, hosts)):
            raise ValueError("must be a name with no scheme or port, such as llm.example.com, or *")
        return tuple(host.lower().rstrip(".") for host in hosts)


class RequestLimits(ConfigModel):
    max_body: ByteSize = Field(default=ByteSize(300 * 10**6), gt=0)
    """The size of a request's body."""

    max_nesting: int = Field(default=128, ge=8, le=400)
    """Levels of arrays and objects in a body."""

    max_values: int = Field(default=2_000_000, ge=1)
    """JSON values in a body."""

    max_text: ByteSize = Field(default=ByteSize(32 * 10**6), gt=0)
    """All of a request but its images and audio."""

    max_messages: int = Field(default=20_000, ge=1)
    """Messages in a conversation."""

    max_images: int = Field(default=1000, ge=0)
    """Images in a request."""

    max_tools: int = Field(default=2000, ge=0)
    """Tools in a request."""

    max_prompts: int = Field(default=16_384, ge=1)
    """Prompts times `n`, texts to embed, or documents to rerank."""

    max_stops: int = Field(default=1024, ge=0)
    """Stop strings in a request."""

    max_stop_length: int = Field(default=4096, ge=1)
    """Characters in a stop string."""

    max_schema: ByteSize = Field(default=ByteSize(10**6), gt=0)
    """One schema, grammar, pattern, list of choices or tool's parameters."""

    max_queue: int = Field(default=1024, ge=1)
    """One tenant's requests that are running or waiting."""

    max_queue_bytes: ByteSize = Field(default=ByteSize(10**9), gt=0)
    """The bodies of those requests together."""

    max_unread: int = Field(default=32_768, ge=1)
    """Pieces of a streamed reply, about a token each, that wait for a slow reader."""


# MERGED: Where the models of one engine come from, and how they share the machine.


class Sources(ConfigModel):
    models_dir: tuple[Path, ...] = ()
    """A folder whose models go by their names. May be repeated."""

    config_file: tuple[Path, ...] = ()
    """A file that describes one model or a list of them. May be repeated."""

    @field_validator("models_dir", "config_file", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str | os.PathLike) else value

    @property
    def paths(self) -> list[Path]:
        return [*self.config_file, *self.models_dir]


class Hosting(ConfigModel):
    max_loaded: int = Field(default=0, ge=0)
    """The most models that are loaded at once. 0: as many as fit in memory."""

    memory: ByteSize | None = Field(default=None, gt=0)
    """RAM for all models together, such as 16GB. Without it, they get what is free within the cgroup's limit."""

    default_model: PathAsStr | None = None
    """The model of a request that names none. Without it, that is the first one loaded."""

    allow_downloads: bool = False
    """Let the model name in a request start a download. Any client, admin or not, can then fill the disk."""

    hang_timeout: Duration = Field(default=30.0, validate_default=True)
    """How long a worker with requests may stand still before it is ended, such as 30s or 2m. -1: never."""

    @field_validator("hang_timeout")
    @classmethod
    def _longer_than_a_heartbeat(cls, value: float) -> float:
        if value < 1:
            raise ValueError("must be a second or more, or -1 for never")
        return value


# MERGED: What a server's log holds.


class LogConfig(ConfigModel):
    log_format: Literal["text", "json"] = "text"
    """With json, every line is an object."""

    log_requests: bool = True
    """Log a line for each request."""

    log_prompts: bool = False
    """Add each request's prompts to its line, and the words of its error, which may quote them."""
