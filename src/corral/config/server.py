"""The settings that are not about one model.

`Sources` and `Hosting` configure an engine, with or without a server. The others say where a server listens, who may
use it, what it logs and how much one request or one tenant may ask of it.
"""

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


class Sources(ConfigModel):
    """Where an engine finds its models, in addition to Corral's home."""

    models_dir: tuple[Path, ...] = ()
    """A folder whose models can be requested by name. May be repeated."""

    config_file: tuple[Path, ...] = ()
    """A model file, which describes one model or a list of them. May be repeated."""

    @field_validator("models_dir", "config_file", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str | os.PathLike) else value

    @property
    def paths(self) -> list[Path]:
        """The model files, followed by the folders."""
        return [*self.config_file, *self.models_dir]


class Hosting(ConfigModel):
    """How the models of one engine share the machine. Each field is a keyword of `Engine`."""

    max_loaded: int = Field(default=0, ge=0)
    """The most models that are loaded at once. 0: as many as fit in memory."""

    memory: ByteSize | None = Field(default=None, gt=0)
    """The RAM for all models together, such as 16GB. Without it, they get what is free within the cgroup's limit."""

    default_model: PathAsStr | None = None
    """The model for a request that names none. Without it, that is the first model that was loaded."""

    allow_downloads: bool = False
    """Let the model name in a request start a download. Any client, admin or not, can then fill the disk."""

    hang_timeout: Duration = Field(default=30.0, validate_default=True)
    """How long a worker with requests may make no progress before it is killed, such as 30s or 2m. -1: never."""

    @field_validator("hang_timeout")
    @classmethod
    def _check_longer_than_a_heartbeat(cls, value: float) -> float:
        if value < 1:
            raise ValueError("must be a second or more, or -1 for never")
        return value


class ListenConfig(ConfigModel):
    """Where the server listens, and how it shuts down."""

    host: str = "127.0.0.1"
    """The address to listen on. Any address but loopback needs an API key."""

    port: int = Field(default=8080, ge=0, le=65535)
    """The port to listen on. 0 picks any free one."""

    drain_seconds: float = Field(default=5, ge=0, le=86_400)
    """How long running requests may go on after SIGTERM or Ctrl-C."""


class AuthConfig(ConfigModel):
    """Who may use the server, and what tenants share."""

    api_key: tuple[str, ...] = Field(default=(), repr=False)
    """An admin API key that clients must send. May be repeated. `corral keys` makes named keys."""

    keys_file: Path | None = None
    """The file that holds the named API keys. Default: keys.json in Corral's home."""

    allow_keyless: bool = False
    """Listen beyond loopback with no API key. Whoever reaches the port can then use and change the models."""

    allow_origin: tuple[str, ...] = ()
    """The origin of a web page that may call the server, such as https://chat.example.com.

    A * is a wildcard. May be repeated.
    """

    allow_host: tuple[str, ...] = ()
    """A domain name by which the server is reached, as behind a proxy. * is a wildcard. May be repeated."""

    share_cache: bool = False
    """Let tenants reuse each other's cached prefixes, images and draft tokens.

    One tenant can then test what another has sent.
    """

    @field_validator("api_key")
    @classmethod
    def _check_keys_suit_a_header(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise ValueError("must be printable ASCII with no spaces, and not empty")
        return keys

    @field_validator("allow_origin")
    @classmethod
    def _normalize_origins(cls, given: tuple[str, ...]) -> tuple[str, ...]:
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
    def _normalize_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(map(_HOST.fullmatch, hosts)):
            raise ValueError("must be a name with no scheme or port, such as llm.example.com, or *")
        return tuple(host.lower().rstrip(".") for host in hosts)


class LogConfig(ConfigModel):
    """What the server's log holds."""

    log_format: Literal["text", "json"] = "text"
    """The format of the log, text or json. With json, every line is an object."""

    log_requests: bool = True
    """Log a line for each request."""

    log_prompts: bool = False
    """Add each request's prompts to its line, and the text of its error, which may quote them."""


class RequestLimits(ConfigModel):
    """The most that one request, or one tenant's requests together, may ask of the server."""

    max_body: ByteSize = Field(default=ByteSize(300 * 10**6), gt=0)
    """The largest size of a request's body."""

    max_nesting: int = Field(default=128, ge=8, le=400)
    """The most levels of nested arrays and objects in a body."""

    max_values: int = Field(default=2_000_000, ge=1)
    """The most JSON values in a body. Its objects may have a quarter as many keys."""

    max_text: ByteSize = Field(default=ByteSize(32 * 10**6), gt=0)
    """The largest size of a request, not counting its images and audio."""

    max_messages: int = Field(default=20_000, ge=1)
    """The most messages in a conversation."""

    max_images: int = Field(default=1000, ge=0)
    """The most images in a request."""

    max_tools: int = Field(default=2000, ge=0)
    """The most tools in a request."""

    max_prompts: int = Field(default=16_384, ge=1)
    """The most prompts times `n`, texts to embed, or documents to rerank in a request."""

    max_stops: int = Field(default=1024, ge=0)
    """The most stop strings in a request. Each is searched for after every token, while other requests wait."""

    max_stop_length: int = Field(default=4096, ge=1)
    """The most characters in a stop string."""

    max_schema: ByteSize = Field(default=ByteSize(10**6), gt=0)
    """The largest size of one schema, grammar, pattern, list of choices or tool's parameters."""

    max_queue: int = Field(default=1024, ge=1)
    """The most requests that one tenant may have running or waiting."""

    max_queue_bytes: ByteSize = Field(default=ByteSize(10**9), gt=0)
    """The largest total size of the bodies of one tenant's running and waiting requests."""

    max_unread: int = Field(default=32_768, ge=1)
    """The most pieces of a streamed reply, about a token each, that may wait for a slow reader."""
