"""Accepts LocalAI's flags and variables as aliases on `corral serve`. Where both are given, Corral's own win."""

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
# The flags and variables that are not spelled as their fields are.
_FLAGS = {"watchdog_idle": "--enable-watchdog-idle"}
_VARIABLES = {"api_keys": "API_KEY"}


class LocalAi(ConfigModel):
    """The LocalAI settings that Corral accepts. Each field is a flag and, in capitals, an environment variable."""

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
        """The arguments of `corral serve` that these settings amount to. Unset ones are left out."""
        values: dict[str, Any] = {
            "api_key": _split_commas(self.api_keys),
            "models": _split_commas(self.load_to_memory),
            "models_dir": [self.models_path] if self.models_path else None,
            "config_file": [self.models_config_file] if self.models_config_file else None,
            "context": max(self.context_size, 0),
            "threads": self.threads,
            "debug": self.debug,
            "max_loaded": self.max_active_backends or (1 if self.single_active_backend else None),
            "parallel": self.llamacpp_parallel if self.parallel_requests else 1,
            "keep_alive": self.watchdog_idle_timeout if self.watchdog_idle else None,
            "external_grpc_backends": _split_commas(self.external_grpc_backends),
        }
        host, _, port = self.address.rpartition(":")
        address = {"host": host.strip("[]") or "0.0.0.0", "port": int(port)} if port else {}
        return {name: value for name, value in values.items() if value} | address


def with_localai_flags(command: Command) -> Command:
    """Add LocalAI's flags to a command, hidden. They and its variables fill the arguments that were not given."""
    own = inspect.signature(command).parameters
    flags = [name for name in LocalAi.model_fields if name not in own]

    @functools.wraps(command)
    def translate(invocation: typer.Context, **arguments: Any) -> None:
        given = _read_variables() | {
            name: value for name in flags if (value := arguments.pop(name)) is not None
        }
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
    annotation = Annotated[kind | None, typer.Option(spelling, hidden=True, help="This is LocalAI's flag.")]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _variable_names(name: str) -> list[str]:
    """Return the names of a field's environment variable. If several are set, the last wins."""
    bare = _VARIABLES.get(name, name.upper())
    return [_PREFIX + bare] if name in _ONLY_WITH_PREFIX else [bare, _PREFIX + bare]


def _read_variables() -> dict[str, str]:
    """Return the fields that the environment sets, and warn of `LOCALAI_*` variables that Corral ignores."""
    names = {spelling: name for name in LocalAi.model_fields for spelling in _variable_names(name)}
    read = {*names, TOKEN_VARIABLE}
    if unread := sorted(one for one in os.environ if one.startswith(_PREFIX) and one not in read):
        tell(f"Corral does not read {', '.join(unread)}.")
    return {name: value for spelling, name in names.items() if (value := os.environ.get(spelling))}


def _split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
