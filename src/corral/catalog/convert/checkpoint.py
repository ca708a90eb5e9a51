"""Reads a folder in transformers' layout: its JSON settings, its chat templates and its safetensors."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from corral.config.backends import CONFIG
from corral.core.errors import ModelError
from corral.core.model_info import Kind

T = TypeVar("T")

Metadata = dict[str, bool | int | float | str | bytes | list[int] | list[float] | list[str]]
"""GGUF keys and their values. In a key, `{arch}` stands for the architecture's name."""

# Maps safetensors' float types to NumPy's. NumPy has no bfloat16, so its bits are carried until `to_float32`.
FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}

_SHARD_INDEX = "model.safetensors.index.json"
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "*Pooling*/config.json",
    _SHARD_INDEX,
)


class UnconvertibleError(Exception):
    """A checkpoint cannot be converted faithfully. The message completes "<model> cannot be converted: "."""


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | dict[str, str] | list[_NamedTemplate] = []


@dataclass(frozen=True)
class Checkpoint:
    """A folder that `save_pretrained` wrote. A missing or damaged file raises a `ModelError` that names it."""

    folder: Path
    source: str
    """The checkpoint's name in error messages: its path, or the repository that it came from."""

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        """Return the checkpoint in a local folder, which errors name by its path."""
        return cls(folder, str(folder))

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8-sig")
        except FileNotFoundError as error:
            raise self._missing_error(name) from error
        except (OSError, UnicodeError) as error:
            raise self._damaged_error(name, error) from error

    def read(self, name: str, shape: type[T]) -> T:
        """Read a JSON file and validate it as `shape`."""
        try:
            # Python's parser is used because transformers writes Infinity and NaN, which msgspec refuses.
            return self.parse(name, json.loads(self.text(name)), shape)
        except json.JSONDecodeError as error:
            raise self._damaged_error(name, error) from error

    def parse(self, name: str, values: object, shape: type[T]) -> T:
        """Validate as `shape` the values that came from the file `name`."""
        try:
            return msgspec.convert(values, shape, str_keys=True)
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.source}/{name} is not valid ({error}); correct that file.") from error

    def settings(self, name: str) -> dict[str, Any]:
        """Return the keys of an optional JSON file, without those that are null."""
        values = self.read(name, dict[str, Any]) if self.has(name) else {}
        return {key: value for key, value in values.items() if value is not None}

    def kind(self) -> Kind | None:
        """Return what the model does, judged by its class in config.json, or None if no backend runs its kind."""
        config = self.settings(CONFIG)
        names = config.get("architectures")
        name = str(names[0]) if isinstance(names, list) and names else ""
        if config.get("is_encoder_decoder"):
            return None
        if name.endswith("ForSequenceClassification"):
            labels = config.get("id2label")
            count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
            return "rerank" if count == 1 else None
        if name.endswith(("ForCausalLM", "LMHeadModel")):
            return "embedding" if self.has("modules.json") else "completion"
        reads_text = "vocab_size" in config and name.endswith(("Model", "ForMaskedLM"))
        return "embedding" if reads_text else None

    def chat_templates(self) -> dict[str, str]:
        """Return the chat templates by their names. The usual one is called "default"."""
        if self.has("chat_template.jinja"):
            others = sorted(self.folder.glob("additional_chat_templates/*.jinja"))
            named = {path.stem: self.text(f"{path.parent.name}/{path.name}") for path in others}
            return {"default": self.text("chat_template.jinja")} | named
        file = "tokenizer_config.json"
        declared = self.parse(file, self.settings(file), _Templates).chat_template
        if isinstance(declared, list):
            return {entry.name: entry.template for entry in declared}
        return {"default": declared} if isinstance(declared, str) else declared

    def weight_files(self) -> list[str]:
        """Return the names of the safetensors files: the single file, or the shards that the index lists."""
        if self.has("model.safetensors") or not self.has(_SHARD_INDEX):
            return ["model.safetensors"]
        return sorted(set(self.read(_SHARD_INDEX, _ShardIndex).weight_map.values()))

    def tensors(self) -> dict[str, LocalTensor]:
        """Return each tensor's type, shape and position in its file, without reading any weights."""
        tensors: dict[str, LocalTensor] = {}
        for name in self.weight_files():
            try:
                # safetensors checks the file, but only gguf's reader can hand bfloat16 to NumPy.
                with safe_open(self.folder / name, "numpy"), SafetensorsLocal(self.folder / name) as shard:
                    tensors |= shard
            except FileNotFoundError as error:
                raise self._missing_error(name) from error
            except (OSError, SafetensorError) as error:
                raise self._damaged_error(name, error) from error
        return tensors

    def _missing_error(self, name: str) -> ModelError:
        return ModelError(
            f"{self.source} has no {name}; save the model and its tokenizer with transformers' "
            "save_pretrained, or use a GGUF version of it."
        )

    def _damaged_error(self, name: str, error: Exception) -> ModelError:
        return ModelError(f"{self.source}/{name} is truncated or damaged ({error}); download it again.")


def is_settings_file(path: PurePath) -> bool:
    """Return whether a conversion may read this file of a checkpoint for something other than weights."""
    return any(fnmatchcase(path.as_posix(), pattern) for pattern in _SETTINGS_FILES)


def map_tensor(tensor: LocalTensor) -> NDArray[Any]:
    """Return a tensor's stored values, memory-mapped from the file for as long as the array lives."""
    return tensor.mmap_bytes().view(FLOAT_TYPES[tensor.dtype]).reshape(tensor.shape)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Convert the values that `map_tensor` gave, which may be the bits of bfloat16, to float32."""
    if values.dtype == FLOAT_TYPES["BF16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
