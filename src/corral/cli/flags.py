"""Flags that derive from the declarations in `corral.core`, and those that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize

from corral.core.declared import Declared

Command = Callable[..., None]

MODEL_HELP = "A GGUF file, a folder, owner/repo[:quant] on Hugging Face, or a name from `corral list`."
Model = Annotated[str, typer.Argument(help=MODEL_HELP, metavar="MODEL")]
ModelsDir = Annotated[
    list[Path] | None,
    typer.Option(envvar="CORRAL_MODELS_DIR", metavar="DIR", help="A folder whose models go by their names."),
]

_AS_TYPED: dict[Any, Any] = {tuple[str, ...]: list[str], ByteSize: str, ByteSize | None: str}


def flags_for(
    parameter: str, declared: type[Declared], *only: str, **own_defaults: float
) -> Callable[[Command], Command]:
    """Give a command a flag and a variable for each field. Those that were set reach `parameter` as a dict."""
    fields = {name: declared.model_fields[name] for name in only or declared.model_fields}
    flags = []
    for name, field in fields.items():
        text = " ".join((field.description or "").split())
        default = (
            f" Default: {value}."
            if type(value := own_defaults.get(name, field.default)) in (int, float)
            else ""
        )
        option = typer.Option(envvar=f"CORRAL_{name.upper()}", help=text + default)
        kind = _AS_TYPED.get(field.annotation, field.annotation)
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        flags.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            given = {name: value for name in fields if (value := arguments.pop(name)) is not None}
            command(**arguments, **{parameter: own_defaults | given})

        others = [
            other for other in inspect.signature(command).parameters.values() if other.name != parameter
        ]
        gather.__signature__ = inspect.Signature([*others, *flags])  # type: ignore[attr-defined]
        gather.__annotations__ = {one.name: one.annotation for one in (*others, *flags)}
        return gather

    return decorate
