"""LocalAI's flags and variables, as other names for those of `corral serve`, which come first."""

import functools
import inspect
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field, field_validator

from corral.cli.flags import Command
from corral.cli.terminal import tell
from corral.config.backends import TOKEN_VARIABLE
from corral.config.base import ConfigModel
from corral.core.units import Duration

_PREFIX = "LOCALAI_"
# LocalAI reads each variable without the prefix too. These could well be meant for another program.
_ONLY_WITH_PREFIX = ("address", "threads", "debug", "api_keys")
_FLAGS = {"watchdog_idle": "--enable-watchdog-idle"}
_VARIABLES = {"api_keys": "API_KEY"}


class LocalAi(ConfigModel):
    """Each field is a flag, and in capitals a variable."""

    address: str = ""
    api_keys: str = Field(default="", repr=False)
    models_path: Path | None = None
    models_config_file: Path | None = None
    load_to_memory: str = ""
    context_size: int = 0
    threads: int = 0
    debug: bool = False
    single_active_backend: bool = False
    max_active_backends: int = 0
    parallel_requests: bool = True
    llamacpp_parallel: int = 0
    watchdog_idle: bool = False
    watchdog_idle_timeout: Duration = 15 * 60
    external_grpc_backends: str = ""

    @field_validator("address")
    @classmethod
    def _has_a_port(cls, address: str) -> str:
        if not (port := re.fullmatch(r".*:([0-9]{1,5})", address)) or int(port[1]) > 65535:
            raise ValueError("give host:port, or :port for every address")
        return address

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `corral serve` that were asked for."""
        values: dict[str, Any] = {
            "api_key": _items(self.api_keys),
            "models": _items(self.load_to_memory),
            "models_dir": self.models_path and [self.models_path],
            "config_file": self.models_config_file and [self.models_config_file],
            "context": max(self.context_size, 0),
            "threads": self.threads,
            "debug": self.debug,
            "max_loaded": self.max_active_backends or int(self.single_active_backend),
            "parallel": self.llamacpp_parallel if self.parallel_requests else 1,
            "keep_alive": self.watchdog_idle and self.watchdog_idle_timeout,
            "external_grpc_backends": _items(self.external_grpc_backends),
        }
        host, _, port = self.address.rpartition(":")
        address = {"host": host.strip("[]") or "0.0.0.0", "port": int(port)} if port else {}
        return {name: value for name, value in values.items() if value} | address


def with_localai_flags(command: Command) -> Command:
    own = inspect.signature(command).parameters
    flags = [name for name in LocalAi.model_fields if name not in own]

    @functools.wraps(command)
    def translate(invocation: typer.Context, **arguments: Any) -> None:
        given = _variables() | {name: value for name in flags if (value := arguments.pop(name)) is not None}
        for name, value in LocalAi.from_keywords(given).arguments.items():
            if (source := invocation.get_parameter_source(name)) and source.name == "DEFAULT":
                arguments[name] = value
        command(**arguments)

    first = inspect.Parameter("invocation", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
    parameters = [first, *own.values(), *map(_flag, flags)]
    translate.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    translate.__annotations__ = {one.name: one.annotation for one in parameters}
    return translate


def _flag(name: str) -> inspect.Parameter:
    kind = bool if LocalAi.model_fields[name].annotation is bool else str
    spelling = _FLAGS.get(name, f"--{name.replace('_', '-')}")
    annotation = Annotated[kind | None, typer.Option(spelling, hidden=True, help="LocalAI's flag.")]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _spellings(name: str) -> list[str]:
    """Of a field's variable. The last that is set counts."""
    bare = _VARIABLES.get(name, name.upper())
    return [_PREFIX + bare] if name in _ONLY_WITH_PREFIX else [bare, _PREFIX + bare]


def _variables() -> dict[str, str]:
    names = {spelling: name for name in LocalAi.model_fields for spelling in _spellings(name)}
    read = {*names, TOKEN_VARIABLE}
    if unread := sorted(one for one in os.environ if one.startswith(_PREFIX) and one not in read):
        tell(f"Corral does not read {', '.join(unread)}.")
    return {name: value for spelling, name in names.items() if (value := os.environ.get(spelling))}


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
