"""Opens a checkpoint's config, tokenizer and weights as its settings say."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError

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
