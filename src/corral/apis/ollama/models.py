"""What tags, ps and show tell about a model."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace

from corral.apis.common.encoding import Json
from corral.apis.ollama import protocol
from corral.apis.ollama.stream import timestamp
from corral.catalog import ModelInfo, names
from corral.catalog.model import metadata_of
from corral.chat.reasoning import find_reasoning_format
from corral.client.async_engine import AsyncEngine
from corral.core.errors import CorralError, ModelError

# MERGED: Which models there are. These read files, so they are called off the event loop.


def models(engine: AsyncEngine) -> list[ModelInfo]:
    """Those served by their paths, then the catalog's."""
    listed = engine.catalog.list()
    served = [*_served(engine, listed)]
    return served + [info for info in listed if all(info.name != other.name for other in served)]


def named(engine: AsyncEngine, name: str) -> ModelInfo:
    """Never a path, and never a download."""
    infos = {info.name: info for info in reversed(models(engine))}
    if info := infos.get(name) or infos.get(names.untagged(name)):
        return info
    return infos[engine.catalog.find(name).name]


def tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _served(engine: AsyncEngine, listed: list[ModelInfo]) -> Iterator[ModelInfo]:
    places = {(info.name, info.source or info.path) for info in listed}
    for file in engine.loaded:
        if (file.name, file.source or file.path) in places or not (file.source or file.path).exists():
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
            defaults=file.defaults,
            stored=False,
        )


_TEMPLATE = "tokenizer.chat_template"
_INFILL_KEYS = ("tokenizer.ggml.fim_mid_token_id", "tokenizer.ggml.middle_token_id")
# Clients need a time also for a model that stays for ever. Ollama gives its longest duration.
_NEVER_SECONDS = 2**63 / 1e9


def tags(engine: AsyncEngine) -> list[Json]:
    infos = sorted(models(engine), key=lambda info: -info.modified)
    return [_entry(info) | {"capabilities": _capabilities(info)} for info in infos if not info.problem]


def running(engine: AsyncEngine) -> Iterator[Json]:
    infos = {info.name: info for info in models(engine)}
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


def show(engine: AsyncEngine, name: str) -> Json:
    info = named(engine, name)
    if info.problem:
        raise ModelError(info.problem)
    metadata = {key: value for key, value in metadata_of(info).items() if not key.startswith(_TEMPLATE)}
    system = info.settings.get("system_prompt", "")
    pairs = [
        (key, json.dumps(value, ensure_ascii=False, default=str))
        for key, value in protocol.listed({**info.settings, **info.defaults})
    ]
    modelfile = [f"FROM {tagged(info.name)}", *(f"PARAMETER {key} {value}" for key, value in pairs)]
    return {
        "modelfile": "\n".join(modelfile + [f'SYSTEM """{system}"""'] * bool(system)) + "\n",
        "parameters": "\n".join(f"{key:30} {value}" for key, value in pairs),
        "template": template_of(info),
        "system": system,
        "license": str(metadata.get("general.license", "")),
        "details": _details(info),
        "model_info": metadata | {"general.parameter_count": info.parameters},
        "capabilities": _capabilities(info),
        "modified_at": timestamp(info.modified),
    }


def template_of(info: ModelInfo) -> str:
    """In Jinja."""
    return str(info.settings.get("chat_template") or metadata_of(info).get(_TEMPLATE, ""))


def digest(*identity: object) -> str:
    """It only tells things apart. A hash of the weights would take minutes."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


def _entry(info: ModelInfo) -> Json:
    return {
        "name": tagged(info.name),
        "model": tagged(info.name),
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
        "parameter_size": _rounded(info.parameters or 0),
        "quantization_level": info.quantization or "unknown",
    }


def _rounded(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.2f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"


def _capabilities(info: ModelInfo) -> list[str]:
    if info.kind not in ("chat", "completion"):
        return ["embedding"] if info.kind == "embedding" else []
    has = {
        "completion": True,
        "tools": info.kind == "chat",
        "thinking": find_reasoning_format(template_of(info)),
        "vision": info.settings.get("mmproj"),
        "insert": metadata_of(info).keys() & _INFILL_KEYS,
        "embedding": info.settings.get("embeddings"),
    }
    return [name for name, able in has.items() if able]
