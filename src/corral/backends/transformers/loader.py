"""Loads a checkpoint in two steps, so that room can be made for it between the estimate and the load."""

import logging
from collections.abc import Callable
from typing import Any

import psutil
import torch
import transformers

from corral.backends import unused
from corral.backends.base import Backend
from corral.backends.transformers.backend import CHECKPOINTS_PER_LANE, TransformersBackend
from corral.backends.transformers.opening import CheckpointReader
from corral.config.load_spec import LoadSpec
from corral.config.model import PositionSettings
from corral.core.errors import ModelError
from corral.core.model_info import Estimate, Forecast
from corral.core.settings.serving import PromptSettings
from corral.core.sizes import format_bytes

log = logging.getLogger(__name__)

_LANES, _FEWEST_LANES = 4, 2
_LONGEST_DEFAULT_CONTEXT = 8192
_HONOURED = {
    "context", "threads", "parallel", "batch_tokens", "f16", "embeddings", "reranking", "pooling",
    "accelerator", "gpu_layers", "main_gpu", "quantization", "tokenizer", "autogptq_device",
    "autogptq_model_base_name", "autogptq_triton", "autogptq_use_fast_tokenizer", *PromptSettings.model_fields,
}  # fmt: skip
# Without these the replies would be another model's.
_REFUSED = ("lora", "mmproj", "overrides", "ngqa", "rms_norm_eps", *PositionSettings.model_fields)


class Loader:
    def __init__(self, loading: LoadSpec, ceiling_bytes: int) -> None:
        """Reads no weights."""
        self._loading, self._ceiling_bytes, settings = loading, ceiling_bytes, loading.settings
        if refused := [name for name in _REFUSED if getattr(settings, name)]:
            raise ModelError(f"The transformers backend cannot honour {', '.join(refused)}. Leave that out.")
        if not settings.debug:
            transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._opening = CheckpointReader(loading)
        self._tokenizer = self._opening.tokenizer()
        self._config = self._opening.config.get_text_config()
        self._context = self._choose_context()
        self._process_bytes = psutil.Process().memory_info().rss
        self.least_bytes = self._plan(0).memory.total
        self.wanted = self._plan(ceiling_bytes)

    def _choose_context(self) -> int:
        config, asked = self._config, self._loading.settings.context
        trained: int | None = getattr(config, "max_position_embeddings", None)
        if trained and self._loading.kind in ("embedding", "rerank"):
            trained = min(trained, self._tokenizer.model_max_length)  # RoBERTa's first positions are padding.
        # RWKV has no positions, and others may have a table of them.
        if asked and trained and asked > trained and config.model_type != "rwkv":
            log.warning("The context is %d and not %d, since that is all that the model has.", trained, asked)
            return trained
        return asked or min(trained or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)

    def _plan(self, budget_bytes: int) -> Forecast:
        """With as many lanes as fit."""
        if self._loading.kind in ("embedding", "rerank"):
            return self._with_lanes(1)
        most = max(self._loading.settings.parallel or _LANES, _FEWEST_LANES)
        plans = (self._with_lanes(lanes) for lanes in range(min(most, 64), _FEWEST_LANES, -1))
        fitting = (plan for plan in plans if plan.memory.total <= budget_bytes)
        return next(fitting, self._with_lanes(_FEWEST_LANES))

    def _with_lanes(self, lanes: int) -> Forecast:
        config, tokens = self._config, lanes * self._context
        stored_bytes = getattr(config.dtype, "itemsize", 4)
        value_bytes = stored_bytes if self._loading.settings.f16 else 4
        cache = tokens * _values_per_token(config) * value_bytes
        checkpointed = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
        memory = Estimate(
            weights=sum(part.stat().st_size for part in self._loading.parts) * value_bytes // stored_bytes,
            cache=cache,
            prefixes=CHECKPOINTS_PER_LANE * cache if checkpointed else 0,
            process=self._process_bytes,
        )
        return Forecast(self._context, tokens, 0, memory, self._ceiling_bytes)

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]:
        plan = self._plan(budget_bytes)
        if plan.memory.total > budget_bytes:
            raise ModelError(
                f"{self._opening.folder} needs {format_bytes(plan.memory.total)} of memory, but only {format_bytes(budget_bytes)} "
                "is available. Lower the context, free some memory or raise --memory."
            )
        unused.report_unused_settings(self._loading.settings, _HONOURED, "the transformers backend")
        torch.set_num_threads(threads)
        backend = TransformersBackend(self._opening.weights(), self._tokenizer, self._loading, plan)
        progress(1.0)
        return backend


def _values_per_token(config: Any) -> int:
    """In the cache. A model without attention has a state of a fixed, small size instead."""
    heads: int = getattr(config, "num_attention_heads", 0)
    if not heads:
        return 0
    head_size: int = getattr(config, "head_dim", None) or config.hidden_size // heads
    layers: int = config.num_hidden_layers
    return 2 * layers * head_size * (getattr(config, "num_key_value_heads", None) or heads)
