"""Finds how a model turns its tokens' states into one vector, from its sentence-transformers files."""

from typing import Any

import msgspec
from gguf import PoolingType

from corral.catalog.convert.checkpoint import Checkpoint, UnconvertibleError

# sentence-transformers has spelled each mode in two ways.
_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Module(msgspec.Struct):
    type: str
    path: str


def read_pooling(checkpoint: Checkpoint, task: str) -> PoolingType | None:
    """None for a model that generates text."""
    modules = checkpoint.read("modules.json", list[_Module]) if checkpoint.has("modules.json") else []
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    if unknown := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise UnconvertibleError(f"it uses sentence-transformers' {min(unknown)} module")
    if task == "rerank":
        return PoolingType.RANK
    if "Pooling" not in paths:
        # The mean is what sentence-transformers gives an encoder that does not say.
        return PoolingType.MEAN if task == "embed" else None

    settings = checkpoint.read(f"{paths['Pooling']}/config.json", dict[str, Any])
    flag = "pooling_mode_"
    flagged = [key.removeprefix(flag) for key, on in settings.items() if key.startswith(flag) and on]
    named = settings.get("pooling_mode") or flagged
    mode = "+".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES:
        raise UnconvertibleError(f"llama.cpp has no pooling mode {mode!r}")
    return _MODES[mode]
