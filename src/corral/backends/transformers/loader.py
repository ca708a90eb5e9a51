"""Loads a Hugging Face checkpoint with transformers, after estimating its memory from its config."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers

from corral.backends.base import Backend, report_unused_settings
from corral.backends.transformers.backend import CHECKPOINTS_PER_SLOT, TransformersBackend
from corral.config.load_spec import LoadSpec
from corral.config.model import PositionSettings, PromptSettings
from corral.core.errors import ModelError, ModelTooLargeError
from corral.core.model_info import Estimate, Forecast, MemoryNeed
from corral.core.units import format_bytes

log = logging.getLogger(__name__)

_MIN_SLOTS, _DEFAULT_SLOTS, _MAX_SLOTS = 2, 4, 64
_MAX_DEFAULT_CONTEXT = 8192
_SUPPORTED_SETTINGS = {
    "context", "threads", "parallel", "batch_tokens", "f16", "embeddings", "reranking", "pooling",
    "accelerator", "gpu_layers", "main_gpu", "quantization", "tokenizer", "autogptq_device",
    "autogptq_model_base_name", "autogptq_triton", "autogptq_use_fast_tokenizer", *PromptSettings.model_fields,
}  # fmt: skip
# These are refused and not only reported, since without them the replies would be another model's.
_REFUSED_SETTINGS = ("lora", "mmproj", "overrides", "ngqa", "rms_norm_eps", *PositionSettings.model_fields)

_MODEL_CLASSES = {"embedding": "AutoModel", "rerank": "AutoModelForSequenceClassification"}
_BITSANDBYTES: dict[str, dict[str, Any]] = {
    "bnb_4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "bnb_8bit": {"load_in_8bit": True},
}


class Loader:
    """The transformers backend's `registry.Loader`. No weights are read until `load`."""

    def __init__(self, spec: LoadSpec, ceiling_bytes: int) -> None:
        self._spec, self._ceiling_bytes, settings = spec, ceiling_bytes, spec.settings
        if refused := [name for name in _REFUSED_SETTINGS if getattr(settings, name)]:
            raise ModelError(f"The transformers backend cannot honour {', '.join(refused)}. Leave that out.")
        if not settings.debug:
            transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._reader = CheckpointReader(spec)
        self._tokenizer = self._reader.tokenizer()
        self._config = self._reader.config.get_text_config()
        self._context_length = self._choose_context_length()
        self._process_bytes = psutil.Process().memory_info().rss
        self.gpu_needs: dict[str, MemoryNeed] = {}
        self.least_bytes = self._plan(0).memory.total
        self.wanted = self._plan(ceiling_bytes)

    def _choose_context_length(self) -> int:
        config, asked = self._config, self._spec.settings.context
        trained: int | None = getattr(config, "max_position_embeddings", None)
        if trained and self._spec.kind in ("embedding", "rerank"):
            trained = min(trained, self._tokenizer.model_max_length)  # RoBERTa's first positions are padding.
        # RWKV has no positions, so it has no limit. Any other model may have a fixed table of them.
        if asked and trained and asked > trained and config.model_type != "rwkv":
            log.warning("The context is %d and not %d, since that is all that the model has.", trained, asked)
            return trained
        return asked or min(trained or _MAX_DEFAULT_CONTEXT, _MAX_DEFAULT_CONTEXT)

    def _plan(self, budget_bytes: int) -> Forecast:
        """Return the plan with as many slots as fit in the budget, or else with the fewest."""
        if self._spec.kind in ("embedding", "rerank"):
            return self._with_slots(1)
        most = max(self._spec.settings.parallel or _DEFAULT_SLOTS, _MIN_SLOTS)
        plans = (self._with_slots(slots) for slots in range(min(most, _MAX_SLOTS), _MIN_SLOTS, -1))
        fitting = (plan for plan in plans if plan.memory.total <= budget_bytes)
        return next(fitting, self._with_slots(_MIN_SLOTS))

    def _with_slots(self, slots: int) -> Forecast:
        """Estimate the memory for this many slots, each with a KV cache of the full context length."""
        config, tokens = self._config, slots * self._context_length
        stored_bytes = getattr(config.dtype, "itemsize", 4)
        value_bytes = stored_bytes if self._spec.settings.f16 else 4
        cache = tokens * _kv_values_per_token(config) * value_bytes
        checkpointed = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
        memory = Estimate(
            weights=sum(part.stat().st_size for part in self._spec.parts) * value_bytes // stored_bytes,
            cache=cache,
            prefixes=CHECKPOINTS_PER_SLOT * cache if checkpointed else 0,
            process=self._process_bytes,
        )
        return Forecast(
            context=self._context_length,
            kv_tokens=tokens,
            gpu_layers=0,
            memory=memory,
            available_bytes=self._ceiling_bytes,
        )

    def load(self, threads: int, budget_bytes: int, progress: Callable[[float], None]) -> Backend[Any]:
        plan = self._plan(budget_bytes)
        if plan.memory.total > budget_bytes:
            raise ModelTooLargeError(
                f"{self._reader.folder} needs {format_bytes(plan.memory.total)} of memory, but only "
                f"{format_bytes(budget_bytes)} is available. Lower the context, free some memory or raise --memory."
            )
        report_unused_settings(self._spec.settings, _SUPPORTED_SETTINGS, "the transformers backend")
        torch.set_num_threads(threads)
        backend = TransformersBackend(self._reader.weights(), self._tokenizer, self._spec, plan)
        progress(1.0)
        return backend


class CheckpointReader:
    """Opens a checkpoint's config, tokenizer and weights as the settings say."""

    def __init__(self, spec: LoadSpec) -> None:
        self._spec, self._settings = spec, spec.settings
        self.folder = spec.parts[0].parent
        self._trust = {"trust_remote_code": spec.trusts_code}
        with self._translate_errors():
            self.config = transformers.AutoConfig.from_pretrained(self.folder, **self._trust)
            self._follow_autogptq()

    def _follow_autogptq(self) -> None:
        """Adapt the config to AutoGPTQ's layout, which has its own weights file name and a quantize_config.json."""
        config, settings = self.config, self._settings
        quantize_file = self.folder / "quantize_config.json"
        quantize_config = json.loads(quantize_file.read_bytes()) if quantize_file.exists() else {}
        if quantize_config and not hasattr(config, "quantization_config"):
            config.quantization_config = quantize_config | {"quant_method": "gptq"}
        if settings.autogptq_triton and hasattr(config, "quantization_config"):
            config.quantization_config["backend"] = "triton"
        weights = self._spec.parts[1:]
        if name := settings.autogptq_model_base_name:
            config.transformers_weights = f"{name}.safetensors"
        elif len(weights) == 1:
            config.transformers_weights = weights[0].name

    def tokenizer(self) -> Any:
        """Load the checkpoint's tokenizer, or the one that the `tokenizer` setting names."""
        path = self.folder / (self._settings.tokenizer or "")
        if not path.exists():
            raise ModelError(f"The tokenizer {path} does not exist. Name a tokenizer.json, or its folder.")
        with self._translate_errors():
            if path.is_file():
                return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, **self._trust)
        # If the tokenizer's files are missing, transformers makes an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ModelError(f"{path} has no tokenizer. Put its files there, or name one with `tokenizer`.")
        return tokenizer

    def weights(self) -> Any:
        """Load the model onto its device, ready for inference."""
        settings, device = self._settings, self._device()
        arguments: dict[str, Any] = {"dtype": "auto" if settings.f16 else torch.float32, **self._trust}
        if not self._spec.trusts_code:
            # config.json may name kernels on the hub for these, which transformers would fetch and run.
            arguments |= {"attn_implementation": None, "experts_implementation": None}
        model_class = getattr(transformers, _MODEL_CLASSES.get(self._spec.kind, "AutoModelForCausalLM"))
        with self._translate_errors():
            if quantization := self._quantization():
                arguments["quantization_config"] = quantization
            if quantized := quantization or hasattr(self.config, "quantization_config"):
                arguments["device_map"] = device  # Such weights cannot be moved afterwards.
            model, report = model_class.from_pretrained(
                self.folder, config=self.config, use_safetensors=True, output_loading_info=True, **arguments
            )
            model = model if quantized else model.to(device)
        # transformers fills what is missing with random numbers. An embedding does not use BERT's pooler.
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
            raise ModelError(f"{self.folder} lacks weights, such as {missing[0]}. Download it again.")
        return model.eval()

    def _quantization(self) -> Any:
        """Return the config for quantizing the weights as they load, or None if they are used as stored."""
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
        """Return the PyTorch device for the first of the settings' accelerators that is available."""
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
    def _translate_errors(self) -> Iterator[None]:
        """Turn whatever transformers raises into a `ModelError`."""
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # transformers has no error classes, so only the text tells the cause.
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause and not self._spec.trusts_code:
                raise ModelError(
                    f"{self.folder} needs to run Python code that came with it. If you trust that, name the "
                    "model in a model file with `trust_remote_code: true`."
                ) from error
            raise ModelError(f"transformers cannot load {self.folder}: {cause:.400}") from error


def _kv_values_per_token(config: Any) -> int:
    """Count the values that one token adds to the KV cache. A model without attention has a small, fixed state."""
    heads: int = getattr(config, "num_attention_heads", 0)
    if not heads:
        return 0
    head_size: int = getattr(config, "head_dim", None) or config.hidden_size // heads
    layers: int = config.num_hidden_layers
    return 2 * layers * head_size * (getattr(config, "num_key_value_heads", None) or heads)
