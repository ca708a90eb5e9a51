"""A model with its weights, its vocabulary and its adapters."""

import ctypes
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from corral.config.model import Settings
from corral.config.values import Value
from corral.core.errors import ModelError
from corral.llama import header, library, lora, params
from corral.llama import params as overrides
from corral.llama import params as rope
from corral.llama.devices import Device
from corral.llama.log_parsing import Footprint
from corral.llama.params import STEP_TOKENS, ContextSize, Placement, Progress
from corral.llama.vocab import LlamaVocab

# MERGED: What a model is, with or without its weights: its metadata, and the contexts that follow from it.


_POOLINGS = {
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
}
_WRONG_TYPE = re.compile(r"Bad metadata override type for key '(.*?)', expected (\w+)")
_CHECK_OVERRIDES = "Check that overrides, ngqa and rms_norm_eps suit this file."


class ModelBase:
    def __init__(
        self,
        path: Path,
        settings: Settings,
        overrides: dict[str, Value],
        loading: llama_cpp.llama_model_params,
    ) -> None:
        library.start()
        library.take_error()
        with library.transcript() as said:
            handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), loading)
        self._log = "".join(said)
        if wrong := _WRONG_TYPE.search(self._log):
            raise ModelError(f"The override of {wrong[1]} has the wrong type. Write it as {wrong[2]}.")
        if not handle:
            raise header.unloadable(path, _CHECK_OVERRIDES if settings.changes_metadata else None)
        self.path, self.settings, self.handle = path, settings, handle
        self.overrides = overrides
        self._loading = loading  # libllama keeps pointers into it.
        self.architecture = self.metadata("general.architecture") or "unknown"
        if kind := self._unsupported_kind():
            raise ModelError(
                f"{path} is {kind} ({self.architecture}), which Corral cannot run. Choose another model."
            )
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.has_position_table = self.architecture in ("gpt2", "mpt", "starcoder")
        """A position past the trained context would read outside the weights."""
        self.has_rope: bool = llama_cpp.llama_model_rope_type(handle) != llama_cpp.LLAMA_ROPE_TYPE_NONE
        self.layers: int = llama_cpp.llama_model_n_layer(handle)
        self.embedding_size: int = llama_cpp.llama_model_n_embd_out(handle)
        self.weights_bytes: int = llama_cpp.llama_model_size(handle)
        self.sliding_window: int = llama_cpp.llama_model_n_swa(handle)
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(
            handle
        ) or llama_cpp.llama_model_is_hybrid(handle)
        self.is_causal = self.metadata(f"{self.architecture}.attention.causal") != "false"
        own_pooling = max(int(self.metadata(f"{self.architecture}.pooling_type") or 0), 0)
        self.ranks: bool = settings.reranking or own_pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        self.pools: bool = self.ranks or bool(own_pooling) or not self.is_causal
        """It gives a vector or a score for a whole text, instead of generating."""
        self._pooling = _POOLINGS.get(settings.pooling or "") or own_pooling or _POOLINGS["mean"]
        if self.ranks:
            self._pooling = llama_cpp.LLAMA_POOLING_TYPE_RANK
        self.rope = rope.rope_params(settings, self.trained_context, self.own_rope) if self.has_rope else {}

    def _unsupported_kind(self) -> str | None:
        if llama_cpp.llama_model_has_encoder(self.handle) and llama_cpp.llama_model_has_decoder(self.handle):
            return "an encoder-decoder model"
        if llama_cpp.llama_model_is_diffusion(self.handle):
            return "a diffusion model"
        # llama_kv_cache_dsv4 keeps a stream for each sequence, and aborts when asked to share a prefix.
        if self.architecture.startswith("deepseek4"):
            return "a model whose sequences cannot share one pool"
        return None

    @property
    def own_context(self) -> int:
        """The window when none is set and memory allows; 0 if the file does not say."""
        if not self.has_rope:
            return self.trained_context
        return rope.stretched_context(self.settings, self.trained_context, self.own_rope)

    def own_rope(self, key: str) -> str | None:
        return self.metadata(f"{self.architecture}.rope.{key}")

    def metadata(self, key: str) -> str | None:
        if (value := self.overrides.get(key)) is not None:
            return value if isinstance(value, str) else str(value).lower()
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), b"", 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def new_context(self, shape: ContextSize) -> llama_cpp.llama_context_p:
        """The handle of a context that follows this model's settings. The caller frees it."""
        chosen = params.for_context(self.settings, shape)
        chosen.embeddings = self.pools or shape.pools
        chosen.pooling_type = self._pooling if chosen.embeddings else llama_cpp.LLAMA_POOLING_TYPE_NONE
        for name, value in self.rope.items():
            setattr(chosen, name, value)
        library.take_error()
        handle: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(self.handle, chosen)
        if not handle:
            reason = library.take_error()
            remedy = (
                "Choose other cache types, or leave them out."
                if "cache type" in reason or "flash_attn" in reason
                else "Lower --kv-tokens and --context, or choose a smaller model."
            )
            raise ModelError(f"{self.path} cannot have a pool of {shape.cells} tokens ({reason}). {remedy}")
        return handle


log = logging.getLogger(__name__)

# Keys that Corral reads and libllama may not.
_OUR_KEYS = ("tokenizer.chat_template", "tokenizer.ggml.normalizer.nfc")


class Model(ModelBase):
    """Lives as long as its process: ending the worker is what frees it."""

    def __init__(
        self,
        path: Path,
        settings: Settings | None = None,
        placement: Placement | None = None,
        progress: Progress | None = None,
    ) -> None:
        settings, placement = settings or Settings(), placement or Placement()
        metadata = overrides.resolve_overrides(path, settings)
        super().__init__(path, settings, metadata, params.for_model(settings, placement, metadata, progress))
        self._report()
        vocab = llama_cpp.llama_model_get_vocab(self.handle)
        if not vocab or llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError(f"{path} has no tokenizer, so it is no language model. Choose another file.")
        self.vocab = LlamaVocab(vocab, composes=self.metadata("tokenizer.ggml.normalizer.nfc") == "true")
        self.adapters = lora.load(self.handle, settings)
        self.threads, self.gpus = placement.threads, placement.gpus
        self.token_budget = settings.batch_tokens or STEP_TOKENS
        self.device = placement.gpus[0].handle if placement.gpus else None

    def _report(self) -> None:
        """What libllama could not do, and went on without."""
        for key in self.overrides:
            if f"'{key}' = " not in self._log and not key.startswith(_OUR_KEYS):
                log.warning("The override of %s does nothing: %s does not use that key.", key, self.path.name)
        if "failed to mlock" in self._log:
            log.warning("The weights of %s cannot be locked in memory. Raise `ulimit -l`.", self.path.name)

    def new_context(self, shape: ContextSize) -> llama_cpp.llama_context_p:
        handle = super().new_context(shape)
        lora.apply(handle, self.adapters)
        return handle

    def template(self, name: str | None = None) -> str | None:
        return self.metadata("tokenizer.chat_template" + (f".{name}" if name else ""))


# MERGED: A model without its weights, which tells in a few milliseconds what loading it would take.


class UnallocatedModel(ModelBase):
    def __init__(self, path: Path, settings: Settings, gpus: Sequence[Device] = ()) -> None:
        file = header.read(path)
        self.vocab_size = file.vocab_size
        metadata = overrides.resolve_overrides(path, settings)
        # Building the tokenizer would take most of the time, and only its size matters here.
        mute: dict[str, Value] = {
            "tokenizer.ggml.model": "none",
            f"{file.architecture}.vocab_size": file.vocab_size,
        }
        placement = params.Placement(mapped=False, gpus=gpus, gpu_layers=-1)
        loading = params.for_model(settings, placement, metadata | mute if file.vocab_size else metadata)
        loading.no_alloc = True
        super().__init__(path, settings, metadata, loading)

    def footprint(self, shape: ContextSize) -> Footprint:
        """With every layer on the GPUs, if there are any."""
        with library.transcript() as said:
            llama_cpp.llama_free(self.new_context(shape))
        return Footprint.from_log("".join(said), shape.sequences)
