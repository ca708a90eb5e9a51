"""Reads Ollama's store in place: a manifest for each model name, whose layers are files among the blobs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from corral.catalog.filenames import children
from corral.catalog.model import Candidate, broken_candidate
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.modelfiles.documents import ConfigEntry, read_json
from corral.catalog.templates import ollama as templates
from corral.catalog.templates.go import GoTemplate, failing
from corral.catalog.weights.header import read_header
from corral.core.errors import ModelError

STORE_FOLDERS = {"manifests", "blobs"}
"""The subfolders by which a folder is recognized as Ollama's store."""

_DEFAULT_HOST, _DEFAULT_NAMESPACE = "registry.ollama.ai", "library"
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_LAYER_KINDS = {
    "config", "model", "projector", "adapter", "draft", "template", "prompt", "system", "params", "messages",
    "license",
}  # fmt: skip
_DIGEST = re.compile("sha256[:-]([0-9a-fA-F]{64})")
_REMEDY = "use a GGUF version of the model from Hugging Face: `corral pull owner/repo`"
# The values with which these parameters ask Ollama to choose.
_UNSET_VALUES = {"num_ctx": 0, "num_thread": 0, "num_batch": 0, "num_gpu": -1}
_OBSOLETE = {
    "penalize_newline": "Ollama itself no longer reads it",
    "f16_kv": "the cache is 16-bit unless `cache_type_k` says otherwise",
}

_Layers = dict[str, list[ConfigEntry]]


def candidates(store: Path) -> Iterator[Candidate]:
    """Yield a candidate for each `manifests/<host>/<namespace>/<model>/<tag>` in the store."""
    for host in children(store / "manifests"):
        for namespace in children(host):
            for model in children(namespace):
                yield from (_candidate(store, manifest) for manifest in children(model))


def _candidate(store: Path, manifest: Path) -> Candidate:
    """Return one manifest's candidate, under its shortest name and with its other spellings as aliases."""
    host, namespace, model, tag = manifest.parts[-4:]
    stems = [f"{host}/{namespace}/{model}"]
    if host.casefold() == _DEFAULT_HOST:
        stems.insert(0, f"{namespace}/{model}")
        if namespace.casefold() == _DEFAULT_NAMESPACE:
            stems.insert(0, model)
    name, *aliases = [f"{stem}:{tag}" for stem in stems]
    if tag.casefold() == "latest":
        aliases += stems
    try:
        layers = _read_layers(store, manifest)
        if "model" not in layers and "tensor" in layers:
            raise ModelError(f"Ollama's {name} is not in the GGUF format; {_REMEDY}.")
        if "model" not in layers:
            raise ModelError(f"Ollama's {name} has no weights here, as with a cloud model; {_REMEDY}.")
        weights = Path(layers["model"][0].text())
        found = Candidate(name, weights, source=manifest, configure=partial(_configure, name, layers))
    except ModelError as error:
        found = broken_candidate(name, manifest, error)
    return replace(found, aliases=tuple(aliases), ignores_case=True)


def _read_layers(store: Path, manifest: Path) -> _Layers:
    """Return a manifest's layers by their kind. Each entry's value is the path of the layer's blob."""
    keys = read_json(manifest).as_dict()
    layers: _Layers = defaultdict(list)
    for key in keys.keys() & {"config", "layers"}:
        for layer in keys[key].as_list():
            values = {name: entry.value for name, entry in layer.as_dict().items()}
            if not (digest := _DIGEST.fullmatch(str(values.get("digest")))):
                raise layer.error("lacks a SHA-256 digest; pull the model again with Ollama")
            kind = key if key == "config" else str(values.get("mediaType")).removeprefix(_MEDIA_TYPE_PREFIX)
            layers[kind].append(layer.with_key(kind).with_value(str(store / "blobs" / f"sha256-{digest[1]}")))
    return dict(layers)


def _configure(name: str, layers: _Layers, config: ConfigBuilder) -> None:
    """Turn a model's layers into settings. Of several layers of one kind the last counts, except for adapters."""
    if evidence := config.summary.ollama_only:
        raise ModelError(
            f"Ollama's {name} loads only in Ollama's patched llama.cpp (it has {evidence}); {_REMEDY}."
        )
    last = {kind: entries[-1] for kind, entries in layers.items()}
    for kind in last.keys() - _LAYER_KINDS:
        config.skip(last[kind], "it is a kind of layer that Corral does not know")
    if config.summary.lacks_llama3_splitting:
        config.set("overrides", last["model"].with_value(["tokenizer.ggml.pre=str:llama-bpe"]))
    if "projector" in last:
        _read_projector(last["projector"], config)
    if "adapter" in last:
        config.set("lora", last["adapter"].with_value([layer.text() for layer in layers["adapter"]]))
    if "draft" in last:
        config.set("draft_model", last["draft"])
    if "system" in last:
        config.set("system_prompt", last["system"].with_value(config.read_text(Path(last["system"].text()))))
    if "params" in last:
        for entry in _read_json_layer(last["params"]).as_dict().values():
            read_parameter(entry, config)
    if config.kind in ("chat", "completion"):
        _read_prompt(last, config)


def _read_json_layer(layer: ConfigEntry) -> ConfigEntry:
    return read_json(Path(layer.text()))


def _read_projector(layer: ConfigEntry, config: ConfigBuilder) -> None:
    if any(key.endswith(".projector_type") for key in read_header(Path(layer.text())).metadata):
        config.set("mmproj", layer)
    else:
        config.skip(layer, f"only Ollama's patched llama.cpp reads it. For images, {_REMEDY}")


def read_parameter(entry: ConfigEntry, config: ConfigBuilder) -> None:
    """Apply one of Ollama's parameters, which the entry's key names."""
    if entry.key in _OBSOLETE:
        config.skip(entry, _OBSOLETE[entry.key])
    elif entry.unquoted != _UNSET_VALUES.get(entry.key, ""):
        config.take(entry)


def _read_prompt(layers: dict[str, ConfigEntry], config: ConfigBuilder) -> None:
    """Set the chat template from the template layer, with the `messages` layer opening every conversation."""
    jinja = None
    if layer := layers.get("template") or layers.get("prompt"):
        template = GoTemplate(config.read_text(Path(layer.text())), layer.text())
        keys = _read_json_layer(layers["config"]).as_dict() if "config" in layers else {}
        jinja = choose_template(layer, template, config, built_in="renderer" in keys or "parser" in keys)
    if "messages" in layers:
        listed = (message.as_dict() for message in _read_json_layer(layers["messages"]).as_list())
        opening = [(m["role"].text(), m["content"].text()) for m in listed if {"role", "content"} <= m.keys()]
        own = str(read_header(config.weights).metadata.get("tokenizer.chat_template", ""))
        if base := jinja or own:
            jinja = templates.opened_with(opening, base)
    if jinja:
        config.set("chat_template", layers["model"].with_value(jinja))


def choose_template(
    layer: ConfigEntry, template: GoTemplate, config: ConfigBuilder, *, built_in: bool
) -> str | None:
    """Return a template as Jinja, or None where the GGUF's own is better. Ollama chooses the same way.

    `built_in` says that the model names a renderer or a parser, which are part of Ollama.
    """
    has_own = config.kind == "chat"
    if has_own and (built_in or re.fullmatch(r"\s*\{\{\s*\.Prompt\s*\}\}\s*", template.text)):
        return None
    if built_in and not template.mentions("Messages"):
        config.skip(layer, f"this model's prompt format is built into Ollama. To chat with it, {_REMEDY}")
        return None
    try:
        jinja = templates.chat(template)
    except ModelError as error:
        if not has_own:
            config.warnings.append(f"{error} Only raw prompts work.")
            return failing(error)
        config.warnings.append(f"{error} The GGUF's own template is used instead.")
        return None
    abilities = {"tools": template.mentions("Tools"), "thinking": "think" in template.text.lower()}
    if lacking := sorted(ability for ability in config.summary.abilities if not abilities[ability]):
        config.skip(
            layer, f"the GGUF's own template is used, since only that supports {' and '.join(lacking)}"
        )
        return None
    return jinja
