"""The commands that manage the catalog: `corral pull`, `list`, `show`, `create`, `cp` and `rm`."""

from datetime import datetime
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Any

import typer

from corral.catalog import ModelInfo
from corral.catalog.model import metadata_of
from corral.cli.completion import complete_model
from corral.cli.flags import MODEL_HELP, AsJson, Model, flags_for
from corral.cli.naming import Yes, expand, obtain, open_catalog
from corral.cli.terminal import can_ask, complain, confirm, escape_controls, print_columns, print_json, tell
from corral.config.model_compat import ExternalSettings
from corral.config.server import Sources
from corral.core.errors import CorralError, ModelError, ModelNotFoundError
from corral.core.model_info import describe_layers, describe_memory
from corral.core.units import format_bytes

NewName = Annotated[str, typer.Argument(metavar="NAME", help="The name of the new model.")]


@flags_for("sources", Sources)
def pull(
    models: Annotated[list[str], typer.Argument(help=MODEL_HELP, metavar="MODEL")],
    sources: dict[str, Any],
    yes: Yes = False,
) -> None:
    """Download models, and convert them to GGUF where needed.

    A name in Ollama's style, such as qwen3:8b, leads to the best match on Hugging Face.
    """
    catalog = open_catalog(sources)
    for model in models:
        file = catalog.resolve(obtain(catalog, model, yes=yes))
        print(escape_controls(f"{file.name} is ready: {file.path}"))


@flags_for("settings", ExternalSettings, "external_grpc_backends")
@flags_for("sources", Sources)
def list_models(sources: dict[str, Any], settings: dict[str, Any], as_json: AsJson = False) -> None:
    """List the stored models and those in the models folders."""
    infos = open_catalog(sources, **settings).list()
    if as_json:
        print_json(infos)
        return
    if not infos:
        tell("There are no models yet. Find one with `corral search WORDS`, and get it with `corral pull`.")
        return
    rows = [("NAME", "KIND", "QUANT", "SIZE", "MODIFIED", "")]
    for info in infos:
        modified = f"{datetime.fromtimestamp(info.modified):%Y-%m-%d}"
        kind, quantization = info.kind or "-", info.quantization or "-"
        note = info.problem or " ".join(f"also {name}" for name in info.short_names)
        rows.append((info.name, kind, quantization, format_bytes(info.size_bytes), modified, note))
    print_columns(rows)


@flags_for("settings", ExternalSettings, "external_grpc_backends")
@flags_for("sources", Sources)
def show(model: Model, sources: dict[str, Any], settings: dict[str, Any], as_json: AsJson = False) -> None:
    """Describe a model, and where its memory would lie on this machine, without loading it."""
    catalog = open_catalog(sources, **settings)
    info = catalog.describe(model := expand(catalog, model))
    if info.problem:
        raise ModelError(info.problem)
    if as_json:
        print_json(info)
        return
    details = {
        "name": info.name,
        "short name": ", ".join(info.short_names),
        "kind": info.kind,
        "backend": info.backend,
        "architecture": info.architecture,
        "parameters": f"{info.parameters:,}" if info.parameters else None,
        "quantization": info.quantization,
        "trained context": info.trained_context,
        "tool format": None if info.reference else _tool_format(info),
        "size": format_bytes(info.size_bytes),
        "file": info.path,
        "MTP head": info.mtp_head,
        "described in": info.source,
        "stored by Corral": "yes" if info.stored else "no",
    }
    rows = [(label, str(value)) for label, value in details.items() if value]
    rows += [
        (name, "its own" if name.endswith("_template") else shorten(str(value), 100))
        for name, value in {**info.settings, **info.defaults}.items()
        if name not in details and name not in info.saved
    ]
    if info.saved:
        saved = ", ".join(f"{name} {value}" for name, value in sorted(info.saved.items()))
        rows += [("saved settings", saved), ("saved in", str(catalog.saved_settings.path_of(info)))]
    if not info.reference and info.path.suffix == ".gguf":
        rows += _forecast_rows(model, sources)
    print_columns(rows + [("warning", warning) for warning in info.warnings])


def _forecast_rows(model: str, sources: dict[str, Any]) -> list[tuple[str, str]]:
    """Say what a load with no flags would choose now, or why it would fail."""
    from corral.client.engine import Engine

    try:
        with Engine(**sources) as engine:
            forecast = engine.estimate(model)
    except CorralError as error:
        return [("warning", str(error))]
    return [
        ("context here", f"{forecast.context} (KV cache of {forecast.kv_tokens} tokens)"),
        ("placement", describe_layers(forecast)),
        *((gpu.id, f"{describe_memory(gpu)} on {gpu.name}") for gpu in forecast.gpu_memory),
        ("RAM", describe_memory(forecast.memory)),
    ]


def _tool_format(info: ModelInfo) -> str | None:
    """Return the name of the tool call format that the model's chat template uses."""
    from corral.chat.template import ChatTemplate, load_template_source
    from corral.chat.template_caps import TemplateCaps
    from corral.config.chat import is_template_name

    if given := info.settings.get("chat_template"):
        source = given if is_template_name(given) else load_template_source(given)
    else:
        metadata, key = metadata_of(info), "tokenizer.chat_template"
        source = str(metadata.get(f"{key}.tool_use") or metadata.get(key, ""))
    if not source or is_template_name(source):
        return None
    return TemplateCaps(ChatTemplate(source), info.settings.get("tool_format")).format_name


@flags_for("sources", Sources)
def create(
    name: NewName,
    sources: dict[str, Any],
    file: Annotated[Path, typer.Option("--file", "-f", help="The Modelfile, in Ollama's format.")] = Path(
        "Modelfile"
    ),
    yes: Yes = False,
) -> None:
    """Create a model from a Modelfile. The weights are not copied."""
    from corral.catalog.modelfiles.modelfile import Modelfile

    catalog, modelfile = open_catalog(sources), Modelfile(file.absolute())
    base = catalog.resolve(obtain(catalog, modelfile.base, yes=yes))
    values, warnings = modelfile.values_over(base)
    for warning in warnings:
        complain(warning)
    print(escape_controls(f"Created {catalog.create(name, base, **values).name} from {base.name}."))


@flags_for("sources", Sources)
def cp(model: Model, name: NewName, sources: dict[str, Any]) -> None:
    """Give a model a second name. The weights are not copied."""
    catalog = open_catalog(sources)
    if (base := catalog.describe(expand(catalog, model))).problem:
        raise ModelError(base.problem)
    print(escape_controls(f"Copied {base.name} to {catalog.create(name, base).name}."))


@flags_for("sources", Sources)
def rm(
    models: Annotated[
        list[str],
        typer.Argument(
            help="The models to delete, as `corral list` names them.",
            metavar="MODEL",
            autocompletion=complete_model,
        ),
    ],
    sources: dict[str, Any],
) -> None:
    """Delete models that Corral stored. Your own files are never deleted."""
    catalog = open_catalog(sources)
    for typed in models:
        model = expand(catalog, typed)
        if model != typed and not (can_ask() and confirm("Delete it?", default=False)):
            raise ModelNotFoundError(
                f"Nothing was deleted for {typed}. To be sure, type `corral rm {model}`."
            )
        freed = catalog.remove(model)
        print(escape_controls(f"Deleted {model}, which freed {format_bytes(freed)}."))
