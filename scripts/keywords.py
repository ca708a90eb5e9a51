"""Writes src/corral/config/keywords.py, the `TypedDict`s that type the keywords of `Engine` and `AsyncEngine`.

A keyword's type is what a caller may pass, which can be wider than what its field stores. `input_types` has the rules.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, ByteSize

from corral.client.inputs import NOT_FOR_EXTRACT, TRANSCRIBE_OPTIONS
from corral.config.base import ConfigModel
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.config.server import Hosting
from corral.config.values import Accepts
from corral.core.requests import Transcribe

MODULE = Path(__file__).resolve().parent.parent / "src/corral/config/keywords.py"
LINE_LENGTH = 110

HEADER = '''\
"""The keywords of `Engine` and `AsyncEngine` as `TypedDict`s, so that editors and type checkers know them.

`scripts/keywords.py` generates this file from the declarations of the options and settings. Do not edit it.
`corral.Options`, `corral.ChatOptions`, `corral.Settings` and `corral.Hosting` say what each keyword means.
An alias follows the keyword that it stands for, and None is the same as leaving a keyword out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from corral.config.chat import SomeTools, Tool
from corral.config.options import AdapterScale
'''


def input_types(annotation: Any) -> list[str]:
    """Return the source text of each member of the union that a caller may pass for this annotation.

    Pydantic's conversions between scalars, such as "0.5" for a float, are left out: catching those is the point.
    """
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return annotated_input_types(arguments[0], arguments[1:])
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in input_types(argument)]
    if origin is Literal:
        # Editors offer the choices, and a variable of type `str` still passes.
        choices = ", ".join(f'"{choice}"' for choice in arguments)
        return [f"Literal[{choices}]", "str"]
    if origin is tuple:
        return input_types(Iterable[arguments[0]])
    if origin is dict:
        return input_types(Mapping[arguments])
    if origin is Callable:
        return ["Callable[..., Any]"]
    if origin:
        return [f"{origin.__name__}[{', '.join(union(input_types(argument)) for argument in arguments)}]"]
    if annotation is ByteSize:
        return ["float", "str"]
    if annotation is NoneType:
        return ["None"]
    if issubclass(annotation, ConfigModel):
        return [annotation.__name__, "Mapping[str, Any]"]
    return [annotation.__name__]


def annotated_input_types(stored: Any, metadata: Iterable[object]) -> list[str]:
    """Return the input type that the metadata declares, or else the one that follows from the stored type.

    A validator that runs first and declares nothing may take anything. On a number, it only maps some values.
    """
    converts = False
    for note in metadata:
        if isinstance(note, Accepts):
            return input_types(note.annotation)
        if isinstance(declared := getattr(note, "json_schema_input_type", None), UnionType):
            return input_types(declared)
        converts |= isinstance(note, BeforeValidator)
    members = input_types(stored)
    return ["Any"] if converts and not {*members} <= {"int", "float", "None"} else members


def union(members: list[str]) -> str:
    unique = sorted(dict.fromkeys(members), key=lambda member: member == "None")
    return "Any" if "Any" in unique else " | ".join(unique)


def keywords_of(model: type[ConfigModel]) -> dict[str, str]:
    """Return the type of each keyword that the model takes, with each field's aliases after its name."""
    validators = model.__pydantic_decorators__.field_validators.values()
    keywords = {}
    for name, field in model.model_fields.items():
        before = [
            BeforeValidator(validator.func)
            for validator in validators
            if validator.info.mode == "before" and name in validator.info.fields
        ]
        members = annotated_input_types(field.annotation, [*field.metadata, *before])
        keywords |= dict.fromkeys([name, *model.spellings()[name]], union([*members, "None"]))
    return keywords


def typed_dict(head: str, docstring: str, keywords: Mapping[str, str]) -> str:
    """Return the source of a class, laid out as `ruff format` would."""
    lines = [f"class {head.removesuffix(')')}, total=False):", f'    """{docstring}"""', ""]
    for name, annotation in keywords.items():
        line = f"    {name}: {annotation}"
        lines.append(line if len(line) <= LINE_LENGTH else f"    {name}: (\n        {annotation}\n    )")
    return "\n".join(lines).rstrip() + "\n"


def source() -> str:
    options, settings = keywords_of(Options), keywords_of(Settings)
    not_for_extract = {name: options.pop(name) for name in sorted(NOT_FOR_EXTRACT)}
    chat_options = keywords_of(ChatOptions)
    tools = {"tools": chat_options.pop("tools")}  # This is a parameter of `act`.
    # `load` has a parameter of this name, and `**keywords` may not repeat one.
    keep_alive = {"keep_alive": settings.pop("keep_alive")}
    hints = get_type_hints(Transcribe)
    transcribe = {name: union(input_types(hints[name])) for name in TRANSCRIBE_OPTIONS}
    classes = [
        ("_CommonKeywords(TypedDict)", "The options that every method that generates text takes.", options),
        (
            "CompleteKeywords(_CommonKeywords)",
            "The keywords of `complete` and `stream_complete`, which are the fields of `corral.Options`.",
            not_for_extract,
        ),
        ("_ChatKeywords(TypedDict)", "The fields of `corral.ChatOptions` but `tools`.", chat_options),
        (
            "TokenizeKeywords(_ChatKeywords)",
            "The keywords of `tokenize`, which are the fields of `corral.ChatOptions`.",
            tools,
        ),
        (
            "ChatKeywords(CompleteKeywords, TokenizeKeywords)",
            "The keywords of `chat` and `stream_chat`: the fields of `corral.Options` and `corral.ChatOptions`.",
            {},
        ),
        (
            "ExtractKeywords(_CommonKeywords, TokenizeKeywords)",
            "The keywords of `extract`, which are those of `chat` without `json_schema` and `n`.",
            {},
        ),
        (
            "ActKeywords(_CommonKeywords, _ChatKeywords)",
            "The keywords of `act`, which are those of `chat` without `tools` and `n`.",
            {"json_schema": not_for_extract["json_schema"]},
        ),
        ("TranscribeKeywords(TypedDict)", "The keywords of `transcribe`.", transcribe),
        (
            "LoadKeywords(TypedDict)",
            "The keywords of `load`: the fields of `corral.Settings` but `keep_alive`, which is a parameter.",
            settings,
        ),
        (
            "EstimateKeywords(LoadKeywords)",
            "The keywords of `estimate`, which are the fields of `corral.Settings`.",
            keep_alive,
        ),
        (
            "EngineKeywords(EstimateKeywords)",
            "The keywords of an engine's constructor: the fields of `corral.Settings` and `corral.Hosting`.",
            keywords_of(Hosting),
        ),
    ]
    return "\n\n".join([HEADER, *(typed_dict(*one) for one in classes)])


if __name__ == "__main__":
    MODULE.write_text(source())
