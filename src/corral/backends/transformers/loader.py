"""Loads a checkpoint in two steps, so that room can be made for it between the estimate and the load."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers

from corral.backends import base
from corral.backends.base import Backend
from corral.backends.transformers.backend import CHECKPOINTS_PER_SLOT, TransformersBackend
from corral.config.load_spec import LoadSpec
from corral.config.model import PositionSettings, PromptSettings
from corral.core.errors import ModelError
from corral.core.model_info import Estimate, Forecast
from corral.core.units import format_bytes

# MERGED: Opens a checkpoint's config, tokenizer and weights as its settings say.


_CLASSES = {"embedding": "AutoModel", "rerank": "AutoModelForSequenceClassification"}
_BITSANDBYTES: dict[str, dict[str, Any]] = {
    "bnb_4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "bnb_8bit": {"load_in_8bit": True},
}


class CheckpointReader:
    def __init__(self, loading: LoadSpec) -> None:
        self._loading, self._settings = loading, loading.settings
        self.folder = loading.parts[0].parent
        self._trust = {"trust_remote_code": loading.trusts_code}
        with self._faults():
            self.config = transformers.AutoConfig.from_pretrained(self.folder, **self._trust)
            self._follow_autogptq()

    def _follow_autogptq(self) -> None:
        """AutoGPTQ gave the weights a name of their own, and kept their description apart."""
        config, settings = self.config, self._settings
        apart = self.folder / "quantize_config.json"
        described = json.loads(apart.read_bytes()) if apart.exists() else {}
        if described and not hasattr(config, "quantization_config"):
            config.quantization_config = described | {"quant_method": "gptq"}
        if settings.autogptq_triton and hasattr(config, "quantization_config"):
            config.quantization_config["backend"] = "triton"
        weights = self._loading.parts[1:]
        if name := settings.autogptq_model_base_name:
            config.transformers_weights = f"{name}.safetensors"
        elif len(weights) == 1:
            config.transformers_weights = weights[0].name

    def tokenizer(self) -> Any:
        place = self.folder / (self._settings.tokenizer or "")
        if not place.exists():
            raise ModelError(f"The tokenizer {place} does not exist. Name a tokenizer.json, or its folder.")
        with self._faults():
            if place.is_file():
                return transformers.PreTrainedTokenizerFast(tokenizer_file=str(place))
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, **self._trust)
        # Without its files, transformers makes an empty one.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ModelError(f"{place} has no tokenizer. Put its files there, or name one with `tokenizer`.")
        return tokenizer

    def weights(self) -> Any:
        settings, device = self._settings, self._device()
        arguments: dict[str, Any] = {"dtype": "auto" if settings.f16 else torch.float32, **self._trust}
        if not self._loading.trusts_code:
            # config.json may name kernels on the hub for these, which transformers would fetch and run.
            arguments |= {"attn_implementation": None, "experts_implementation": None}
        kind = getattr(transformers, _CLASSES.get(self._loading.kind, "AutoModelForCausalLM"))
        with self._faults():
            if quantization := self._quantization():
                arguments["quantization_config"] = quantization
            if quantized := quantization or hasattr(self.config, "quantization_config"):
                arguments["device_map"] = device  # Such weights cannot be moved afterwards.
            model, report = kind.from_pretrained(
                self.folder, config=self.config, use_safetensors=True, output_loading_info=True, **arguments
            )
            model = model if quantized else model.to(device)
        # transformers fills what is missing with random numbers. An embedding does not use BERT's pooler.
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
            raise ModelError(f"{self.folder} lacks weights, such as {missing[0]}. Download it again.")
        return model.eval()

    def _quantization(self) -> Any:
        method = self._settings.quantization
        if not method or method == getattr(self.config, "quantization_config", {}).get("quant_method"):
            return None
        if method not in _BITSANDBYTES:
            raise ModelError(
                f"{self.folder} cannot be given the quantization {method!r}. Use {' or '.join(_BITSANDBYTES)}, "
                "or a checkpoint that is already quantized."
            )
        return transformers.BitsAndBytesConfig(**_BITSANDBYTES[method])

    def _device(self) -> str:
        settings = self._settings
        if settings.autogptq_device:
            return settings.autogptq_device
        if settings.gpu_layers == 0:
            return "cpu"
        # PyTorch calls ROCm's devices cuda too.
        cuda = f"cuda:{settings.main_gpu or 0}" if torch.cuda.is_available() else None
        metal = "mps" if torch.backends.mps.is_available() else None
        xpu = f"xpu:{settings.main_gpu or 0}" if torch.xpu.is_available() else None
        found = {"cpu": "cpu", "auto": cuda or "cpu", "cuda": cuda, "rocm": cuda, "metal": metal, "sycl": xpu}
        for name in (settings.accelerator or "auto").lower().split(","):
            if device := found.get(name.strip()):
                return device
        kinds = " or ".join(name for name, device in found.items() if device)
        raise ModelError(f"PyTorch finds no {settings.accelerator} device. Set accelerator to {kinds}.")

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # transformers has no error class of its own.
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause and not self._loading.trusts_code:
                raise ModelError(
                    f"{self.folder} needs to run Python code that came with it. If you trust that, name the "
                    "model in a model file with `trust_remote_code: true`."
                ) from error
            raise ModelError(f"transformers cannot load {self.folder}: {cause:.400}") from error


log = logging.getLogger(__name__)

_SLOTS, _FEWEST_SLOTS = 4, 2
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
            return self._with_slots(1)
        most = max(self._loading.settings.parallel or _SLOTS, _FEWEST_SLOTS)
        plans = (self._with_slots(slots) for slots in range(min(most, 64), _FEWEST_SLOTS, -1))
        fitting = (plan for plan in plans if plan.memory.total <= budget_bytes)
        return next(fitting, self._with_slots(_FEWEST_SLOTS))

    def _with_slots(self, slots: int) -> Forecast:
        config, tokens = self._config, slots * self._context
        stored_bytes = getattr(config.dtype, "itemsize", 4)
        value_bytes = stored_bytes if self._loading.settings.f16 else 4
        cache = tokens * _values_per_token(config) * value_bytes
        checkpointed = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
        memory = Estimate(
            weights=sum(part.stat().st_size for part in self._loading.parts) * value_bytes // stored_bytes,
            cache=cache,
            prefixes=CHECKPOINTS_PER_SLOT * cache if checkpointed else 0,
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
        base.report_unused_settings(self._loading.settings, _HONOURED, "the transformers backend")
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
