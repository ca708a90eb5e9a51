"""A transformers checkpoint that is run as it is, and not converted. Its config.json stands for it."""

import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from corral.catalog.convert import Checkpoint
from corral.catalog.convert.checkpoint import UnconvertibleError
from corral.catalog.convert.config import read_config, read_pooling
from corral.catalog.filenames import model_parts
from corral.catalog.weights.summary import Summary, abilities
from corral.config.backends import CONFIG
from corral.core.errors import ModelError
from corral.core.model_info import Kind

AUTOGPTQ = "quantize_config.json"


def needs_transformers(checkpoint: Checkpoint) -> bool:
    """Its config rules a conversion out, and is of a kind that transformers can run for us."""
    try:
        read_config(checkpoint)
    except UnconvertibleError:
        return _kind(checkpoint) is not None
    except ModelError:  # The conversion says what is wrong.
        return False
    return checkpoint.has(AUTOGPTQ)


def summarize(path: Path) -> Summary:
    checkpoint = Checkpoint.at(path.parent)
    config, kind = checkpoint.read(CONFIG, dict[str, Any]), kind_of(checkpoint)
    template = chat_template(path.parent)
    method, values = _quantization(checkpoint), sum(map(_count_values, _weights(path)))
    precision = method or config.get("dtype") or config.get("torch_dtype")
    return Summary(
        architecture=str(config.get("model_type")),
        parameters=0 if method else values,  # Quantized weights are packed several to a value.
        trained_context=_number(config, "max_position_embeddings", "n_positions", "context_length"),
        width=_number(config, "hidden_size", "n_embd"),
        kind="chat" if kind == "completion" and template else kind,
        abilities=abilities(template),
        precision=str(precision) if precision else None,
    )


def chat_template(folder: Path) -> str:
    return Checkpoint.at(folder).chat_templates().get("default", "")


def pooling(folder: Path) -> str | None:
    """As its sentence-transformers files say."""
    try:
        mode = read_pooling(Checkpoint.at(folder), "generate")
    except UnconvertibleError as error:
        cause = str(error).replace("llama.cpp", "Corral")
        raise ModelError(f"{folder} cannot embed here: {cause}; use an external backend.") from None
    return mode.name.lower() if mode else None


def kind_of(checkpoint: Checkpoint) -> Kind:
    if kind := _kind(checkpoint):
        return kind
    raise ModelError(f"{checkpoint.source} is no decoder, text encoder or reranker; choose another model.")


def _kind(checkpoint: Checkpoint) -> Kind | None:
    config = checkpoint.settings(CONFIG)
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    if config.get("is_encoder_decoder"):
        return None
    if name.endswith("ForSequenceClassification"):
        labels = config.get("id2label")
        count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
        return "rerank" if count == 1 else None
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "embedding" if checkpoint.has("modules.json") else "completion"
    reads_text = "vocab_size" in config and name.endswith(("Model", "ForMaskedLM"))
    return "embedding" if reads_text else None


def _quantization(checkpoint: Checkpoint) -> str | None:
    match checkpoint.settings(CONFIG):
        case {"quantization_config": {"quant_method": str(method)}}:
            return method
    return "gptq" if checkpoint.has(AUTOGPTQ) else None


def _weights(path: Path) -> list[Path]:
    if weights := model_parts(path)[1:]:
        return weights
    raise ModelError(f"{path.parent} has no safetensors files; save the model with save_pretrained.")


def _count_values(path: Path) -> int:
    try:
        with safe_open(path, "numpy") as file:
            return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}); download it again.") from error


def _number(config: dict[str, Any], *spellings: str) -> int | None:
    return next((value for key in spellings if isinstance(value := config.get(key), int)), None)
