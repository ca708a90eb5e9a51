"""A cluster's configuration, from the flags of `corral cluster` or the arguments of `serve deploy`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from corral.catalog.modelfiles.kobold import read_server_keys
from corral.config.base import ConfigModel
from corral.config.model import Settings
from corral.config.server import AuthConfig, Hosting, LogConfig, RequestLimits
from corral.core.errors import InvalidRequestError

FIXED_MODEL = (
    "A cluster's model is fixed: it stays loaded as it was deployed. To change it, deploy the cluster again."
)
# A cluster takes these fields of `Hosting`. The rest are about choosing among models.
HOSTING = ("memory", "hang_timeout")


class Layout(ConfigModel):
    """The number of replicas, and what each reserves."""

    replicas: int = Field(default=1, ge=1)
    """The number of replicas, each of which holds a copy of the model."""

    max_replicas: int | None = Field(default=None, ge=1)
    """Let Ray Serve add replicas under load, up to this many, and remove them again."""

    target_requests: float = Field(default=8, gt=0)
    """With `max_replicas`, the number of concurrent requests that one replica should have."""

    replica_gpus: float = Field(default=0, ge=0)
    """The GPUs that Ray reserves for each replica, such as 1 or 0.5."""

    @model_validator(mode="after")
    def _room_to_grow(self) -> Self:
        if self.most_replicas < self.replicas:
            raise ValueError("max_replicas must not be less than replicas")
        return self

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas


@dataclass(frozen=True)
class ClusterConfig:
    """All that an operator says about a cluster, checked."""

    model: str
    layout: Layout
    access: AuthConfig
    limits: RequestLimits
    logs: LogConfig
    hosting: Hosting
    settings: Settings

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        values = dict(keywords)
        if not isinstance(model := values.pop("model", None), str):
            raise InvalidRequestError("model is required: a path, a listed name or owner/repo[:quant].")
        if password := read_server_keys(model).password:
            values.setdefault("api_key", [password])
        kinds = (Layout, AuthConfig, RequestLimits, LogConfig, Hosting, Settings)
        parts: list[Any] = [kind.from_keywords(values, *kinds) for kind in kinds]
        config = cls(model, *parts)
        if refused := config.engine_keywords.keys() & {"keep_alive", *Hosting.model_fields} - {*HOSTING}:
            raise InvalidRequestError(f"{min(refused)} cannot be set. {FIXED_MODEL}")
        return config

    @property
    def engine_keywords(self) -> dict[str, Any]:
        """The keywords of each replica's engine."""
        return self.hosting.given(Hosting) | self.settings.given(Settings)
