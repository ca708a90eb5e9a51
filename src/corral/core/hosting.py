"""Where the models of one engine come from, and how they share the machine."""

import os
from pathlib import Path

from pydantic import ByteSize, Field, field_validator

from corral.config.base import ConfigModel
from corral.core.units import Duration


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

    default_model: str | None = None
    """The model of a request that names none. Without it, that is the first one loaded."""

    allow_downloads: bool = False
    """Let the model name in a request start a download. Any client, admin or not, can then fill the disk."""

    hang_timeout: Duration = Field(default=30.0, validate_default=True)
    """How long a worker with requests may stand still before it is ended, such as 30s or 2m. -1: never."""

    @field_validator("default_model", mode="before")
    @classmethod
    def _a_path_is_a_name_too(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("hang_timeout")
    @classmethod
    def _longer_than_a_heartbeat(cls, value: float) -> float:
        if value < 1:
            raise ValueError("must be a second or more, or -1 for never")
        return value
