"""Writes docs/reference.md from the declarations in corral.config, and docs/results.md from the result types."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import corral
from corral.config.base import ConfigModel, format_default
from corral.config.chat import ChatOptions
from corral.config.model import GROUPS, ObsoleteSettings
from corral.config.options import Options
from corral.config.server import AuthConfig, Hosting, ListenConfig, LogConfig, RequestLimits, Sources

DOCS = Path(__file__).resolve().parent.parent / "docs"

RESULTS = {
    "Generated text": [corral.Reply, corral.Choice, corral.ToolCall, corral.Logprob, corral.Usage],
    "Labels and tool loops": [corral.Classification, corral.Transcript],
    "Streams": [corral.Delta, corral.CallDelta],
    "Embeddings and reranking": [corral.Embeddings, corral.Ranking, corral.Ranked],
    "Speech": [corral.Transcription],
    "Models": [corral.ModelFacts, corral.Forecast, corral.ModelStatus, corral.Step],
    "Batch files": [corral.BatchResult],
}
"""The result types by the title of their section. A class that one of them holds is added to its section."""


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def config_table(*kinds: type[ConfigModel]) -> str:
    rows = ["| Name | Default | Meaning |", "|---|---|---|"]
    for kind in kinds:
        for name, spellings in kind.spellings().items():
            field = kind.model_fields[name]
            names = ", ".join(f"`{spelling}`" for spelling in dict.fromkeys([name, *spellings]))
            default = f"`{text}`" if (text := format_default(field.default)) else ""
            rows.append(f"| {names} | {default} | {one_line(field.description)} |")
    return "\n".join(rows)


def reference_page() -> str:
    settings = "\n\n".join(
        f"### {title}\n\n{config_table(group)}"
        for title, group in GROUPS.items()
        if group is not ObsoleteSettings
    )
    obsolete = ", ".join(f"`{name}`" for name in ObsoleteSettings.model_fields)
    return f"""\
# Reference

This page lists every option and setting. An **option** belongs to one request, and a **setting** to a model, an engine
or the server. Where a row has several names, the others are aliases. Each setting is also a flag of `corral serve` and
an environment variable, under its first name: `kv_tokens` is `--kv-tokens` and `CORRAL_KV_TOKENS`.

`scripts/reference.py` generates this page from the declarations in `src/corral/config/`.

## Options

Options are keywords in Python, and fields of the request's body over HTTP. [Sampling](sampling.md) gives the order in
which they apply, and [Results](results.md) describes what comes back in Python.

{config_table(Options)}

### Chat options

A chat takes these options as well.

{config_table(ChatOptions)}

## Settings

These settings apply to each model. They are keywords of `Engine` and of `load`, and keys of a
[model file](model-files.md).

{settings}

These obsolete settings are accepted, with a warning that says why they do nothing: {obsolete}.

## Models

These settings apply to [all of an engine's models together](serving.md). They are keywords of `Engine`.

{config_table(Sources, Hosting)}

## The server

{config_table(ListenConfig, AuthConfig, LogConfig)}

### Limits

A request past a limit gets a 413 for its body's size or values, a 429 with `Retry-After` for a full queue, and
otherwise a 400.

{config_table(RequestLimits)}
"""


class Member(NamedTuple):
    """A field, a property or a method of a result type. A method's annotation is that of its result."""

    name: str
    annotation: Any
    docstring: str


def members(kind: type) -> Iterator[Member]:
    """Yield the class's own fields, properties and methods. Python keeps a field's docstring only in the source."""
    hints = get_type_hints(kind)
    (definition,) = ast.parse(inspect.getsource(kind)).body
    for statement, following in pairwise([*definition.body, None]):
        match statement, following:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                yield Member(name, hints[name], docstring)
            case ast.AnnAssign(ast.Name(name)), _:
                yield Member(name, hints[name], "")
    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and not name.startswith("_"):
            if function is member:
                name += f"({', '.join(list(inspect.signature(function).parameters)[1:])})"
            summary = (inspect.getdoc(function) or "").partition("\n\n")[0]
            yield Member(name, get_type_hints(function)["return"], summary)


def held_classes(annotation: Any) -> Iterator[type]:
    """Yield Corral's own classes in an annotation."""
    if inspect.isclass(annotation) and annotation.__module__.startswith("corral."):
        yield annotation
    for argument in get_args(annotation):
        yield from held_classes(argument)


def result_sections() -> dict[str, list[type]]:
    """Return `RESULTS` with every class that its classes hold, each once."""
    sections = {title: list(kinds) for title, kinds in RESULTS.items()}
    listed = {kind for kinds in sections.values() for kind in kinds}
    for kinds in sections.values():
        for kind in kinds:  # The list grows as it is read.
            for held in (held for member in members(kind) for held in held_classes(member.annotation)):
                if held not in listed:
                    listed.add(held)
                    kinds.append(held)
    return sections


def type_text(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return " | ".join(f'"{choice}"' for choice in arguments)
    if origin in (Union, UnionType):
        return " | ".join(map(type_text, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(type_text, arguments))}]"
    return {NoneType: "None", ...: "..."}.get(annotation) or annotation.__name__


def result_table(kind: type) -> str:
    rows = [
        f"### {kind.__name__}",
        "",
        inspect.getdoc(kind),
        "",
        "| Name | Type | Meaning |",
        "|---|---|---|",
    ]
    for member in members(kind):
        text = f"`{type_text(member.annotation)}`".replace("|", r"\|")
        if held := next(held_classes(member.annotation), None):
            text = f"[{text}](#{held.__name__.lower()})"
        rows.append(f"| `{member.name}` | {text} | {one_line(member.docstring)} |")
    return "\n".join(rows)


def results_page() -> str:
    sections = "\n\n".join(
        "\n\n".join([f"## {title}", *map(result_table, kinds)]) for title, kinds in result_sections().items()
    )
    return f"""\
# Results

This page describes the objects that the [Python API](python.md) returns. They are all frozen: their fields cannot be
assigned. `scripts/reference.py` generates the page from their docstrings.

{sections}
"""


PAGES = {DOCS / "reference.md": reference_page, DOCS / "results.md": results_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())
