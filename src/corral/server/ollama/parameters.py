"""A request's `options`, which a model has as its `parameters`."""

from typing import Any

from pydantic import ConfigDict

from corral.apis.common.protocol import LenientOptions
from corral.core.options import Options
from corral.core.settings import Settings

DEFAULTS = Options(top_p=0.9, min_p=0, n_keep=4, truncate=True)
"""Where Ollama's differ from ours."""

# Those that belong to a model's load, each with the value that asks for nothing.
_AT_LOAD = {
    "num_batch": 0,
    "num_gpu": -1,
    "main_gpu": 0,
    "num_thread": 0,
    "use_mmap": None,
    "use_mlock": False,
    "numa": False,
    "low_vram": False,
}
_RETIRED = ("penalize_newline", "f16_kv", "logits_all", "vocab_only", "embedding_only")
# Clients read these in what /api/show tells.
_OLLAMAS_NAMES = {
    "context": "num_ctx",
    "batch_tokens": "num_batch",
    "gpu_layers": "num_gpu",
    "threads": "num_thread",
    "mmap": "use_mmap",
    "max_tokens": "num_predict",
    "n_keep": "num_keep",
}


class Parameters(LenientOptions):
    """Corral's own options are taken here too."""

    model_config = ConfigDict(extra="allow")

    @property
    def unapplied(self) -> str | None:
        """A warning. Clients send these with every request, and a reload would stall everybody else."""
        if names := ", ".join(_at_load(self.model_extra or {})):
            return f"A request cannot change {names}. Use the model's parameters or the server's flags."
        return None


def of_a_model(given: dict[str, Any]) -> dict[str, Any]:
    """As settings and defaults. Any other setting may name a file, and so is not for the network to set."""
    rest = {name: value for name, value in given.items() if name not in (*_AT_LOAD, *_RETIRED, "num_ctx")}
    settings = Settings.from_keywords(_at_load(given) | {"num_ctx": given.get("num_ctx") or None})
    return settings.given(Settings) | Options.from_keywords(rest).given(Options)


def listed(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """Of a model's settings and defaults, with a pair for each stop string."""
    return [
        (_OLLAMAS_NAMES.get(name, name), item)
        for name, value in values.items()
        if name in _OLLAMAS_NAMES or name in Options.model_fields
        for item in (value if name == "stop" else [value])
    ]


def _at_load(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name, idle in _AT_LOAD.items() if given.get(name) not in (None, idle)}
