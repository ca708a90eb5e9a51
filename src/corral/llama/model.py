"""A model's weights and metadata."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from corral.core.errors import ModelError
from corral.llama import library
from corral.llama.shape import Shape
from corral.llama.vocab import Vocab


class Model:
    """Lives as long as its process: ending the worker is what frees it."""

    def __init__(self, path: Path, *, mapped: bool = True, ranks: bool = False) -> None:
        """`ranks`: it is a reranker, which not every such file says of itself."""
        library.start()
        params = llama_cpp.llama_model_default_params()
        if not mapped:
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise ModelError(
                f"llama.cpp cannot load {path} ({library.take_error()}). Download it again, or choose another model."
            )
        self.path = path
        self.handle = handle
        self.architecture = self.metadata("general.architecture") or "unknown"
        if kind := self._unsupported_kind():
            raise ModelError(
                f"{path} is {kind} ({self.architecture}), which Corral cannot run. Choose another model."
            )
        vocab = llama_cpp.llama_model_get_vocab(handle)
        if not vocab or llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError(f"{path} has no tokenizer, so it is no language model. Choose another file.")
        self.vocab = Vocab(vocab, composes=self.metadata("tokenizer.ggml.normalizer.nfc") == "true")
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.has_position_table = self.architecture in ("gpt2", "mpt", "starcoder")
        """A position past the trained context would read outside the weights."""
        self.embedding_size: int = llama_cpp.llama_model_n_embd_out(handle)
        self.weights_bytes: int = llama_cpp.llama_model_size(handle)
        self.sliding_window: int = llama_cpp.llama_model_n_swa(handle)
        self.is_recurrent: bool = llama_cpp.llama_model_is_recurrent(
            handle
        ) or llama_cpp.llama_model_is_hybrid(handle)
        self.is_causal = self.metadata(f"{self.architecture}.attention.causal") != "false"
        self.pooling = int(
            self.metadata(f"{self.architecture}.pooling_type") or llama_cpp.LLAMA_POOLING_TYPE_NONE
        )
        if ranks:
            self.pooling = llama_cpp.LLAMA_POOLING_TYPE_RANK
        elif self.pooling <= llama_cpp.LLAMA_POOLING_TYPE_NONE and not self.is_causal:
            self.pooling = llama_cpp.LLAMA_POOLING_TYPE_MEAN
        self.pools: bool = self.pooling > llama_cpp.LLAMA_POOLING_TYPE_NONE
        """It gives a vector or a score for a whole text, instead of generating."""
        self.ranks: bool = self.pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK

    def new_context(self, shape: Shape) -> llama_cpp.llama_context_p:
        """The handle of a context that follows this model's settings. The caller frees it."""
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = shape.cells
        params.n_seq_max = shape.sequences
        # One micro-batch: pooling over several is wrong, and a later one may reclaim an earlier one's window.
        params.n_batch = params.n_ubatch = shape.batch_tokens
        params.n_outputs_max = shape.outputs
        params.n_threads = params.n_threads_batch = shape.threads
        params.kv_unified = True
        params.swa_full = False
        params.no_perf = True
        params.embeddings = self.pools
        params.pooling_type = self.pooling
        if not shape.sequences <= shape.outputs <= shape.batch_tokens <= shape.cells:
            raise ValueError(f"libllama aborts on {shape}")
        handle: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(self.handle, params)
        if not handle:
            raise ModelError(
                f"{self.path} does not fit with a pool of {shape.cells} tokens ({library.take_error()}). "
                "Lower --kv-tokens and --context, or choose a smaller model."
            )
        return handle

    def _unsupported_kind(self) -> str | None:
        if llama_cpp.llama_model_has_encoder(self.handle) and llama_cpp.llama_model_has_decoder(self.handle):
            return "an encoder-decoder model"
        if llama_cpp.llama_model_is_diffusion(self.handle):
            return "a diffusion model"
        # llama_kv_cache_dsv4 keeps a stream for each sequence, and aborts when asked to share a prefix.
        if self.architecture.startswith("deepseek4"):
            return "a model whose sequences cannot share one pool"
        return None

    def metadata(self, key: str) -> str | None:
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), b"", 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def template(self, name: str | None = None) -> str | None:
        return self.metadata("tokenizer.chat_template" + (f".{name}" if name else ""))
