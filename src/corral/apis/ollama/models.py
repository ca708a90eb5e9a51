"""Looks up models by name, and describes them for /api/tags, /api/ps and /api/show.

These functions read files, so they are called off the event loop.
"""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.ollama.stream import timestamp
from corral.catalog import ModelInfo, names
from corral.catalog.model import metadata_of
from corral.chat.reasoning import mentions_reasoning
from corral.client.base import BaseEngine
from corral.config.options import Options
from corral.core.errors import CorralError, ModelError

_TEMPLATE_KEY = "tokenizer.chat_template"
_INFILL_KEYS = ("tokenizer.ggml.fim_mid_token_id", "tokenizer.ggml.middle_token_id")
# Clients need an expiry time even for a model that stays loaded for ever. Ollama gives its longest duration.
_NEVER_SECONDS = 2**63 / 1e9
# Ollama's names for Corral's settings and options. Clients look for them in the reply of /api/show.
_PARAMETER_NAMES = {
    "context": "num_ctx",
    "batch_tokens": "num_batch",
    "gpu_layers": "num_gpu",
    "threads": "num_thread",
    "mmap": "use_mmap",
    "max_tokens": "num_predict",
    "n_keep": "num_keep",
}


def tags(engine: BaseEngine) -> list[Json]:
    """Describe every usable model, newest first, for /api/tags."""
    infos = sorted(list_models(engine), key=lambda info: -info.modified)
    return [_entry(info) | {"capabilities": _capabilities(info)} for info in infos if not info.problem]


def running(engine: BaseEngine) -> Iterator[Json]:
    """Describe every loaded model, for /api/ps."""
    infos = {info.name: info for info in list_models(engine)}
    for status in engine.status():
        if not (facts := status.facts):
            continue
        memory = facts.memory
        for name in (status.name, *status.other_names):
            if name in infos:
                yield _entry(infos[name]) | {
                    # Clients work out the GPU's share from these two, so the prefix cache's limit is left out.
                    "size": memory.weights + memory.cache + memory.compute + memory.gpu,
                    "size_vram": memory.gpu,
                    "context_length": facts.context,
                    "expires_at": timestamp(status.expires_at or time.time() + _NEVER_SECONDS),
                }


def show(engine: BaseEngine, name: str) -> Json:
    """Describe one model in full, for /api/show."""
    info = named(engine, name)
    if info.problem:
        raise ModelError(info.problem)
    metadata = {key: value for key, value in metadata_of(info).items() if not key.startswith(_TEMPLATE_KEY)}
    system = info.settings.get("system_prompt", "")
    pairs = [
        (key, json.dumps(value, ensure_ascii=False, default=str))
        for key, value in _parameters({**info.settings, **info.saved, **info.defaults})
    ]
    modelfile = [f"FROM {_with_tag(info.name)}", *(f"PARAMETER {key} {value}" for key, value in pairs)]
    if system:
        modelfile.append(f'SYSTEM """{system}"""')
    return {
        "modelfile": "\n".join(modelfile) + "\n",
        "parameters": "\n".join(f"{key:30} {value}" for key, value in pairs),
        "template": template_of(info),
        "system": system,
        "license": str(metadata.get("general.license", "")),
        "details": _details(info),
        "model_info": metadata | {"general.parameter_count": info.parameters},
        "capabilities": _capabilities(info),
        "modified_at": timestamp(info.modified),
    }


def list_models(engine: BaseEngine) -> list[ModelInfo]:
    """List the models that are served by path, and then those of the catalog."""
    listed = engine.catalog.list()
    served = [*_served_by_path(engine, listed)]
    return served + [info for info in listed if all(info.name != other.name for other in served)]


def named(engine: BaseEngine, name: str) -> ModelInfo:
    """Find a listed model by its name. The name is never read as a path, and never starts a download."""
    infos = {info.name: info for info in reversed(list_models(engine))}
    if info := infos.get(name) or infos.get(names.untagged(name)):
        return info
    return infos[engine.catalog.find(name).name]


def _with_tag(name: str) -> str:
    """Add `:latest` to a name that has no tag."""
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _served_by_path(engine: BaseEngine, listed: list[ModelInfo]) -> Iterator[ModelInfo]:
    """Describe the served models that the catalog does not list."""
    places = {(info.name, info.source or info.path) for info in listed}
    for file in engine.resolver.present_files:
        if (file.name, file.source or file.path) in places:
            continue
        try:
            weights = engine.catalog.describe(str(file.path))
        except CorralError:
            continue
        yield replace(
            weights,
            name=file.name,
            kind=file.kind,
            source=file.source,
            settings=file.settings,
            saved=file.saved,
            defaults=file.defaults,
            stored=False,
        )


def template_of(info: ModelInfo) -> str:
    """Return a model's Jinja chat template, or an empty string if it has none."""
    return str(info.settings.get("chat_template") or metadata_of(info).get(_TEMPLATE_KEY, ""))


def digest(*identity: object) -> str:
    """Make a digest that only serves to tell things apart. A real hash of the weights would take minutes."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


def _parameters(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """List a model's settings and defaults as Ollama's parameters, with one pair for each stop string."""
    return [
        (_PARAMETER_NAMES.get(name, name), item)
        for name, value in values.items()
        if name in _PARAMETER_NAMES or name in Options.model_fields
        for item in (value if name == "stop" else [value])
    ]


def _entry(info: ModelInfo) -> Json:
    """Return the fields that /api/tags and /api/ps share."""
    return {
        "name": _with_tag(info.name),
        "model": _with_tag(info.name),
        "modified_at": timestamp(info.modified),
        "size": info.size_bytes,
        "digest": digest(info.path, info.size_bytes, info.modified, info.settings, info.defaults),
        "details": _details(info),
    }


def _details(info: ModelInfo) -> Json:
    return {
        "parent_model": "",
        "format": {"llama-cpp": "gguf", "transformers": "safetensors"}.get(info.backend or "llama-cpp", ""),
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": _parameter_size(info.parameters or 0),
        "quantization_level": info.quantization or "unknown",
    }


def _parameter_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.2f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"


def _capabilities(info: ModelInfo) -> list[str]:
    if info.kind not in ("chat", "completion"):
        return ["embedding"] if info.kind == "embedding" else []
    has = {
        "completion": True,
        "tools": info.kind == "chat",
        "thinking": mentions_reasoning(template_of(info)),
        "vision": info.settings.get("mmproj"),
        "insert": metadata_of(info).keys() & _INFILL_KEYS,
        "embedding": {**info.settings, **info.saved}.get("embeddings"),
    }
    return [name for name, able in has.items() if able]
