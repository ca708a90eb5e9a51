"""The commands that manage the catalog: `corral pull`, `list`, `show` and `rm`."""

from datetime import datetime
from textwrap import shorten
from typing import Annotated, Any

import typer

from corral.catalog import Catalog, ModelInfo
from corral.catalog.model import metadata_of
from corral.cli.flags import MODEL_HELP, Model, flags_for
from corral.cli.terminal import escape_controls, print_columns, tell
from corral.config.model import Settings
from corral.config.model_compat import ExternalSettings
from corral.config.server import Sources
from corral.core.errors import CorralError, ModelError
from corral.core.model_info import describe_layers, describe_memory
from corral.core.units import format_bytes


@flags_for("sources", Sources)
def pull(
    models: Annotated[list[str], typer.Argument(help=MODEL_HELP, metavar="MODEL")],
    sources: dict[str, Any],
) -> None:
    """Download models, and convert them to GGUF where needed."""
    for model in models:
        file = _catalog(sources).resolve(model)
        print(escape_controls(f"{file.name} is ready: {file.path}"))


@flags_for("settings", ExternalSettings, "external_grpc_backends")
@flags_for("sources", Sources)
def list_models(sources: dict[str, Any], settings: dict[str, Any]) -> None:
    """List the stored models and those in the models folders."""
    infos = _catalog(sources, **settings).list()
    if not infos:
        tell("There are no models yet. Get one with `corral pull HuggingFaceTB/SmolLM2-360M-Instruct`.")
        return
    rows = [("NAME", "KIND", "QUANT", "SIZE", "MODIFIED", "")]
    for info in infos:
        modified = f"{datetime.fromtimestamp(info.modified):%Y-%m-%d}"
        kind, quantization = info.kind or "-", info.quantization or "-"
        rows.append(
            (info.name, kind, quantization, format_bytes(info.size_bytes), modified, info.problem or "")
        )
    print_columns(rows)


@flags_for("settings", ExternalSettings, "external_grpc_backends")
@flags_for("sources", Sources)
def show(model: Model, sources: dict[str, Any], settings: dict[str, Any]) -> None:
    """Describe a model, and where its memory would lie on this machine, without loading it."""
    info = _catalog(sources, **settings).describe(model)
    if info.problem:
        raise ModelError(info.problem)
    details = {
        "name": info.name,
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
        if name not in details
    ]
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


def _catalog(sources: dict[str, Any], **settings: Any) -> Catalog:
    return Catalog(
        models_dirs=Sources.from_keywords(sources).paths, settings=Settings.from_keywords(settings)
    )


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
def rm(
    models: Annotated[
        list[str], typer.Argument(help="The models to delete, as `corral list` names them.", metavar="MODEL")
    ],
    sources: dict[str, Any],
) -> None:
    """Delete models that Corral stored. Your own files are never deleted."""
    for model in models:
        freed = _catalog(sources).remove(model)
        print(escape_controls(f"Deleted {model}, which freed {format_bytes(freed)}."))
