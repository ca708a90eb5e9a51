"""A GGUF model in libllama, either with its weights (`Model`) or without them (`UnallocatedModel`)."""

import ctypes
import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import llama_cpp
import numpy as np

from corral.config.model import DEFAULT_TOKEN_BUDGET, Settings
from corral.config.values import Value
from corral.core.errors import ModelError
from corral.core.types import FLOAT_BYTES
from corral.llama import header, hooks, library, lora, memory_breakdown, params
from corral.llama.memory_breakdown import MemoryUse
from corral.llama.params import ContextSize, Placement, Progress
from corral.llama.vocab import LlamaVocab

log = logging.getLogger(__name__)

CHECK_OVERRIDES_ADVICE = "Check that overrides, ngqa and rms_norm_eps suit this file."

# Laying out a KV cache takes memory too, so a larger one than this is extrapolated.
_MAX_MEASURED_CELLS = 131072

# Of the memories in llama_model::create_memory, two abort on the copy of a range of cells: that of deepseek4, which is
# refused, and llama_memory_hybrid_idx, which these use. A saved state of qwen4exp also lacks the M-RoPE positions from
# which its indexer's keys are pooled again.
_WHOLE_COPIES_ONLY = ("qwen4exp", "glm5-next", "kimi-k31")
# The graphs of these store a recurrent state at a wrong offset if a pass has several sequences: plamo2 in its Mamba
# layer, and the others in build_rwkv_token_shift_store, which takes their strided view for a contiguous one.
_ONE_SEQUENCE_A_PASS = ("plamo2", "arwkv7", "rwkv6qwen2")

_POOLING_TYPES = {
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
}
_MULTI_AXIS_ROPE_TYPES = (llama_cpp.LLAMA_ROPE_TYPE_MROPE, llama_cpp.LLAMA_ROPE_TYPE_IMROPE)
_WRONG_OVERRIDE_TYPE = re.compile(r"Bad metadata override type for key '(.*?)', expected (\w+)")
# Corral reads these metadata keys itself, so an override of one has an effect even if libllama ignores it.
_KEYS_READ_BY_CORRAL = ("tokenizer.chat_template", "tokenizer.ggml.normalizer.nfc")


class ModelBase:
    """A `llama_model`'s metadata, and the contexts that can be made from it. Neither needs the weights."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        placement: Placement,
        overrides: dict[str, Value],
        model_params: llama_cpp.llama_model_params,
    ) -> None:
        library.start()
        library.take_error()
        with library.capture_log() as logged:
            handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), model_params)
        self._load_log = "".join(logged)
        if wrong := _WRONG_OVERRIDE_TYPE.search(self._load_log):
            raise ModelError(f"The override of {wrong[1]} has the wrong type. Write it as {wrong[2]}.")
        if not handle:
            raise header.load_error(path, _load_advice(settings, placement))
        self.resources = ExitStack()
        """All that `close` frees, last first. What is made from the model adds itself."""
        self.resources.callback(llama_cpp.llama_model_free, handle)
        self.placement = placement
        self.path, self.settings, self.handle = path, settings, handle
        self.overrides = overrides
        self._model_params = model_params  # libllama keeps pointers into it.
        self.architecture = self.metadata("general.architecture") or "unknown"
        if kind := self._unsupported_kind():
            raise ModelError(
                f"{path} is {kind} ({self.architecture}), which Corral cannot run. Choose another model."
            )
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.has_position_table = self.architecture in ("gpt2", "mpt", "starcoder")
        """Whether positions are learned embeddings. One past the trained context would be read out of bounds."""
        rope_type = llama_cpp.llama_model_rope_type(handle)
        self.has_rope: bool = rope_type != llama_cpp.LLAMA_ROPE_TYPE_NONE
        self.position_axes = 4 if rope_type in _MULTI_AXIS_ROPE_TYPES else 1
        """How many numbers make up the position of an image's cell: four with M-RoPE."""
        self.layers: int = llama_cpp.llama_model_n_layer(handle)
        self.embedding_size: int = llama_cpp.llama_model_n_embd_out(handle)
        self.weights_bytes: int = llama_cpp.llama_model_size(handle)
        self.sliding_window: int = llama_cpp.llama_model_n_swa(handle)
        is_hybrid: bool = llama_cpp.llama_model_is_hybrid(handle)
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(handle) or is_hybrid
        self.needs_single_sequence = self.architecture == "minimax-m3"
        """Whether the model's sparse attention is right only while one sequence has the KV cache to itself."""
        self.can_batch = self.architecture not in _ONE_SEQUENCE_A_PASS
        """Whether a forward pass is right when it has several sequences."""
        self.can_offload = not self.needs_single_sequence and self.architecture not in _WHOLE_COPIES_ONLY
        """Whether a prefix's KV can be saved in blocks and restored exactly."""
        self.is_causal = self.metadata(f"{self.architecture}.attention.causal") != "false"
        file_pooling = max(int(self.metadata(f"{self.architecture}.pooling_type") or 0), 0)
        self.is_reranker: bool = settings.reranking or file_pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        self.is_pooling: bool = self.is_reranker or bool(file_pooling) or not self.is_causal
        """Whether the model gives an embedding or a score for a whole text, instead of generating."""
        self._pooling_type = (
            _POOLING_TYPES.get(settings.pooling or "") or file_pooling or _POOLING_TYPES["mean"]
        )
        if self.is_reranker:
            self._pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
        self.rope = (
            params.rope_params(settings, self.trained_context, self.rope_metadata) if self.has_rope else {}
        )
        """The RoPE parameters that the settings change, by their names in `llama_context_params`."""
        self.token_budget = settings.batch_tokens or DEFAULT_TOKEN_BUDGET
        """The most tokens in one step."""

    def close(self) -> None:
        """Free the model, with its contexts and its projector."""
        self.resources.close()

    def _unsupported_kind(self) -> str | None:
        """Describe the kind of model, if it is one that Corral cannot run."""
        if llama_cpp.llama_model_has_encoder(self.handle) and llama_cpp.llama_model_has_decoder(self.handle):
            return "an encoder-decoder model"
        if llama_cpp.llama_model_is_diffusion(self.handle):
            return "a diffusion model"
        # llama_kv_cache_dsv4 keeps a separate cache for each sequence, and aborts when asked to share a prefix.
        if self.architecture.startswith("deepseek4"):
            return "a model whose sequences cannot share one KV cache"
        # Its input is frames of audio, and its only KV cache is a sliding window, whose cells libllama overwrites.
        if self.architecture == "moshi":
            return "a speech model"
        return None

    @property
    def native_context(self) -> int:
        """The context length that the model supports, with RoPE scaling; 0 if the file does not say.

        It is the default context length, where memory allows.
        """
        if not self.has_rope:
            return self.trained_context
        return params.scaled_context(self.settings, self.trained_context, self.rope_metadata)

    @property
    def uses_own_kernels(self) -> bool:
        """Whether Corral's kernels compute what they can of the layers on the CPU.

        Their hook makes ggml wait for a GPU after each of its parts of the graph, so it is not set without need.
        """
        is_on_cpu = self.placement.gpu_layers <= self.layers or self.settings.low_vram
        return self.settings.cpu_kernels == "corral" and is_on_cpu and not hooks.why_unavailable()

    @cached_property
    def can_roll_back(self) -> bool:
        """Whether the model's recurrent state can be cut back by a context's `rollback_tokens`."""
        if not self.is_recurrent:
            return False
        context = self.new_context(ContextSize(params.PADDING_CELLS, 1, 4, 1, threads=1, rollback_tokens=1))
        granted: int = llama_cpp.llama_n_rs_seq(context)
        llama_cpp.llama_free(context)
        return granted > 0

    def rope_metadata(self, key: str) -> str | None:
        """Return the metadata value `<architecture>.rope.<key>`."""
        return self.metadata(f"{self.architecture}.rope.{key}")

    def metadata(self, key: str) -> str | None:
        """Return a GGUF metadata value as text, with overrides applied, or None if there is none."""
        if (value := self.overrides.get(key)) is not None:
            return value if isinstance(value, str) else str(value).lower()
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), b"", 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def new_context(
        self,
        size: ContextSize,
        head_of: llama_cpp.llama_context_p | None = None,
        hook: hooks.Hook | None = None,
    ) -> llama_cpp.llama_context_p:
        """Make a `llama_context` that follows this model's settings. The caller frees it.

        With `head_of`, it runs only this file's MTP head, which drafts for that context.
        """
        context_params = params.context_params(self.settings, size)
        if hook:
            context_params.cb_eval, context_params.cb_eval_user_data = hook.callback, hook.state
        context_params.embeddings = self.is_pooling or size.embeddings
        context_params.pooling_type = (
            self._pooling_type if context_params.embeddings else llama_cpp.LLAMA_POOLING_TYPE_NONE
        )
        if head_of:
            context_params.ctx_type, context_params.ctx_other = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, head_of
        elif self.placement.cpu_expert_layers or (self.placement.gpus and self.settings.override_tensor):
            context_params.moe_cache_size = self.settings.moe_cache_mib * 2**20
        for name, value in self.rope.items():
            setattr(context_params, name, value)
        library.take_error()
        handle: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(
            self.handle, context_params
        )
        if not handle:
            reason = library.first_error()
            # libllama has no error codes, so its log chooses the advice.
            remedy = (
                "Choose other cache types, or leave them out."
                if "cache type" in reason or "flash_attn" in reason
                else "Check the settings that were given for it."
            )
            raise library.error(f"{self.path} cannot have a KV cache of {size.cells} tokens", remedy)
        return handle


class Model(ModelBase):
    """A model with its weights, its vocabulary and its LoRA adapters."""

    def __init__(
        self,
        path: Path,
        settings: Settings | None = None,
        placement: Placement | None = None,
        *,
        mapped: bool = True,
        threads: int = 1,
        progress: Progress | None = None,
        mtp_layers: int = 0,
        load_mtp: bool = False,
    ) -> None:
        """Read or map the weights, and with `load_mtp` those of the file's MTP head too.

        `mtp_layers` is the header's, and matters only with a GPU.
        """
        settings, placement = settings or Settings(), placement or Placement()
        metadata = params.resolve_overrides(path, settings)
        model_params = params.model_params(
            settings, placement, metadata, mapped=mapped, mtp_layers=mtp_layers
        )
        model_params.load_mtp = load_mtp
        if progress:
            callback = llama_cpp.llama_progress_callback(lambda done, _: progress(done) or True)
            model_params.progress_callback = callback
        super().__init__(path, settings, placement, metadata, model_params)
        self._warn_of_ignored_settings()
        vocab = llama_cpp.llama_model_get_vocab(self.handle)
        if not vocab or llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError(f"{path} has no tokenizer, so it is no language model. Choose another file.")
        self.vocab = LlamaVocab(vocab, composes=self.metadata("tokenizer.ggml.normalizer.nfc") == "true")
        self.threads = threads
        try:
            self.adapters = lora.load(self.handle, settings)
        except library.AllocationError:
            self.close()
            raise

    def _warn_of_ignored_settings(self) -> None:
        """Warn of the overrides that libllama never read, and of an `mlock` that failed."""
        for key in self.overrides:
            if f"'{key}' = " not in self._load_log and not key.startswith(_KEYS_READ_BY_CORRAL):
                log.warning("The override of %s does nothing: %s does not use that key.", key, self.path.name)
        if "failed to mlock" in self._load_log:
            log.warning("The weights of %s cannot be locked in memory. Raise `ulimit -l`.", self.path.name)

    def new_context(
        self,
        size: ContextSize,
        head_of: llama_cpp.llama_context_p | None = None,
        hook: hooks.Hook | None = None,
    ) -> llama_cpp.llama_context_p:
        handle = super().new_context(size, head_of, hook)
        lora.apply(handle, self.adapters)
        return handle

    def template(self, name: str | None = None) -> str | None:
        """Return the file's default chat template, or a named one such as `tool_use`."""
        return self.metadata("tokenizer.chat_template" + (f".{name}" if name else ""))


class UnallocatedModel(ModelBase):
    """A model opened without its weights, which tells in a few milliseconds how much memory it would take."""

    def __init__(
        self,
        parts: Sequence[Path],
        settings: Settings,
        placement: Placement | None = None,
        headers: Sequence[header.GGUFHeader] = (),
        *,
        load_mtp: bool = False,
    ) -> None:
        """`parts` are the model's files. Their `headers` are read unless they are given."""
        self._parts, self._headers = parts, headers or [header.read(part) for part in parts]
        path, file, placement = parts[0], self._headers[0], placement or Placement()
        self.vocab_size, self.mtp_layers = file.vocab_size, file.mtp_layers
        self.expert_layers = sorted({layer for part in self._headers for layer in part.expert_layers})
        self._measured: dict[tuple[ContextSize, UnallocatedModel | None], MemoryUse] = {}
        metadata = params.resolve_overrides(path, settings)
        # Building the tokenizer would take most of the time, and only its size matters here.
        no_tokenizer: dict[str, Value] = {
            "tokenizer.ggml.model": "none",
            f"{file.architecture}.vocab_size": file.vocab_size,
        }
        all_overrides = metadata | no_tokenizer if file.vocab_size else metadata
        model_params = params.model_params(
            settings, placement, all_overrides, mapped=False, mtp_layers=file.mtp_layers
        )
        model_params.no_alloc, model_params.load_mtp = True, load_mtp
        super().__init__(path, settings, placement, metadata, model_params)

    def placed(self, placement: Placement) -> "UnallocatedModel":
        """Return this model with another placement."""
        if placement == self.placement:
            return self
        load_mtp = self._model_params.load_mtp
        return UnallocatedModel(self._parts, self.settings, placement, self._headers, load_mtp=load_mtp)

    def with_mtp_layers(self) -> "UnallocatedModel":
        """Return this model with the layers of its MTP head, which are otherwise skipped."""
        return UnallocatedModel(self._parts, self.settings, self.placement, self._headers, load_mtp=True)

    def has_tensor(self, name: str) -> bool:
        return any(name.encode() in part.tensors for part in self._headers)

    def memory_use(self, size: ContextSize, head_of: "UnallocatedModel | None" = None) -> MemoryUse:
        """Return the memory that the weights and a context of this size would take.

        With `head_of`, the context is that of this file's MTP head, as it drafts for that model's context of this size.
        """
        if size.cells > _MAX_MEASURED_CELLS >= 2 * size.batch_tokens:
            step = _MAX_MEASURED_CELLS // 2
            small, large = (
                self.memory_use(replace(size, cells=cells), head_of) for cells in (step, 2 * step)
            )
            return large + (large + small * -1) * (size.cells / step - 2)
        if (size, head_of) not in self._measured:
            self._measured[size, head_of] = self._measure(size, head_of)
        return self._measured[size, head_of]

    def _measure(self, size: ContextSize, head_of: "UnallocatedModel | None") -> MemoryUse:
        with ExitStack() as contexts:
            target = None
            if head_of:
                contexts.callback(llama_cpp.llama_free, target := head_of.new_context(size))
                size = size.for_mtp_head()
            contexts.callback(llama_cpp.llama_free, context := self.new_context(size, target))
            use = memory_breakdown.measure(context, self.placement)
        # A context that pools makes no logits.
        outputs = np.zeros_like(use.compute)
        outputs[0] = (
            size.outputs * (self.embedding_size if size.embeddings else self.vocab_size) * FLOAT_BYTES
        )
        return replace(use, compute=use.compute + outputs)


def _load_advice(settings: Settings, placement: Placement) -> str | None:
    """Name the settings that may be why a model did not load, if there are any."""
    if settings.changes_metadata:
        return CHECK_OVERRIDES_ADVICE
    if placement.gpus and settings.override_tensor:
        return "Check the patterns of override_tensor."
    if len(placement.gpus) > 1 and settings.split_mode in ("row", "tensor"):
        return "Leave out split_mode."
    return None
