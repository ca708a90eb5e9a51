"""Derives flags and environment variables from the declarations in `corral.config`, and holds shared arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from corral.cli.completion import complete_model
from corral.config.base import ConfigModel, format_default
from corral.config.model import CommonSettings, Settings
from corral.config.model_compat import ObsoleteSettings
from corral.config.server import RequestLimits

Command = Callable[..., None]

MODEL_HELP = "A name from `corral list`, a GGUF file, a folder, or owner/repo[:quant] on Hugging Face."
Model = Annotated[str, typer.Argument(help=MODEL_HELP, metavar="MODEL", autocompletion=complete_model)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# The settings that --help shows beside the common ones.
_OFTEN_USED = ("mmproj", "lora", "draft_model", "cache_ram", "cache_disk")
_METAVARS = {list[str]: "<str>", list[Path]: "<path>"}


def _show_all_flags(context: typer.Context, asked: bool) -> None:
    if asked:
        for flag in context.command.params:
            setattr(flag, "hidden", False)  # noqa: B010 (Typer's base class does not declare it)
        print(context.get_help())
        raise typer.Exit


_HELP_ALL = typer.Option(
    "--help-all",
    callback=_show_all_flags,
    is_eager=True,
    help="Show all flags, including the rarely used ones.",
)


def flags_for(
    parameter: str,
    declared: type[ConfigModel],
    *only: str,
    rare: bool = False,
    own_defaults: Mapping[str, float] = {},
) -> Callable[[Command], Command]:
    """Return a decorator that gives a command a flag and a `CORRAL_*` variable for each field of `declared`.

    If `only` names fields, the others get none. The values that the user set reach the command as a dict, in its
    argument named `parameter`, which several decorators may fill. Flags that are `rare` show only in --help-all, and
    have no variables, since a name such as CORRAL_MEMORY means something else to a server.

    `own_defaults` change only the help. The command itself applies them, below the defaults in a model's file.
    """
    fields = list(only or declared.model_fields)
    hidden = set(fields) if rare or declared is RequestLimits else set()
    if declared is Settings:
        fields = [name for name in fields if name not in ObsoleteSettings.model_fields]
        hidden = set(fields) - {*CommonSettings.model_fields, *_OFTEN_USED}
    flags = [
        _flag(
            name,
            declared.model_fields[name],
            own_defaults.get(name),
            hidden=name in hidden,
            has_variable=not rare,
        )
        for name in fields
    ]
    if declared is Settings and hidden:
        flags.append(_parameter("help_all", Annotated[bool, _HELP_ALL], default=False))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            given = {name: value for name in fields if (value := arguments.pop(name)) is not None}
            arguments.pop("help_all", None)
            command(**arguments | {parameter: arguments.get(parameter, {}) | given})

        others = [
            other for other in inspect.signature(command).parameters.values() if other.name != parameter
        ]
        gather.__signature__ = inspect.Signature([*others, *flags])  # type: ignore[attr-defined]
        gather.__annotations__ = {one.name: one.annotation for one in (*others, *flags)}
        return gather

    return decorate


def _flag(
    name: str, field: FieldInfo, own_default: float | None, *, hidden: bool, has_variable: bool
) -> inspect.Parameter:
    text = " ".join((field.description or "").split())
    default = field.default if own_default is None else own_default
    if default is not False and format_default(default):
        text += f" Default: {'on' if default is True else format_default(default)}."
    kind = _parsed_type(Annotated[field.annotation, None, *field.metadata])
    option = typer.Option(
        envvar=f"CORRAL_{name.upper()}" if has_variable else None,
        metavar=_METAVARS.get(kind),
        help=text,
        hidden=hidden,
    )
    return _parameter(name, Annotated[kind | None, option], default=None)


def _parameter(name: str, annotation: Any, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parsed_type(kind: Any) -> Any:
    """Return the type that Typer should parse for a field.

    A value with a notation of its own, such as a size or a duration, stays text for the field's validator.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        inner = _parsed_type(arguments[0])
        return str if inner in (int, float) and any(hasattr(note, "func") for note in arguments) else inner
    if origin in (Union, UnionType):
        kinds = [one for one in arguments if one is not NoneType]
        return _parsed_type(kinds[0]) if len(kinds) == 1 else str
    if origin is tuple:
        return list[Path] if arguments[0] is Path else list[str]
    return kind if origin is Literal or kind in (bool, int, float) else str
