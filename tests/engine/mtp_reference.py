"""Qwen3.5's head for multi-token prediction in NumPy, with no KV cache, as a reference for a tiny model's drafts."""

import gguf
import llama_cpp
import numpy as np

from corral.llama import params
from corral.llama.context import view
from corral.llama.model import Model

HEADS, ROPE_BASE, EPSILON = 2, 10_000, 1e-5


class ReferenceHead:
    """The head of the tiny `qwen35+mtp`. Its inputs are the model's embeddings of each token, from a cold run."""

    def __init__(self, path):
        self._model = Model(path)
        self._weights = {
            tensor.name.removeprefix("blk.2.").removesuffix(".weight"): np.array(tensor.data)
            for tensor in gguf.GGUFReader(path).tensors
        }
        settings = params.context_params(
            self._model.settings, params.ContextSize(256, 1, 256, 256, threads=1)
        )
        settings.embeddings, settings.pooling_type = True, llama_cpp.LLAMA_POOLING_TYPE_NONE
        self._context = llama_cpp.llama_init_from_model(self._model.handle, settings)

    def logits(self, tokens, draft):
        """Return the logits from which each token of a draft after `tokens` is chosen."""
        states, rows = self._embed(tokens[:-1]), []
        states = np.concatenate((np.zeros_like(states[:1]), states))
        for length in range(len(draft)):
            last = self._block([*tokens, *draft[:length]], states)
            states = np.vstack((states, last))
            rows.append(self._weights["nextn.shared_head_head"] @ last)
        return np.array(rows)

    def _embed(self, tokens):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert not llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(ids, len(tokens)))
        embeddings = view(
            llama_cpp.llama_get_embeddings(self._context), len(tokens) * self._model.embedding_size
        )
        return embeddings.reshape(len(tokens), -1).copy()

    def _block(self, tokens, states):
        """Return the head's hidden state after the last token."""

        def norm(name, x):
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON) * self._weights[name]

        def linear(name, x):
            # BLAS would start threads, which is slow while other tests run.
            return np.einsum("...i,oi->...o", x, self._weights[name])

        embeddings = self._weights["nextn.embed_tokens"][tokens]
        x = linear("nextn.eh_proj", np.hstack((norm("nextn.enorm", embeddings), norm("nextn.hnorm", states))))
        inner = norm("attn_norm", x)
        gated, keys, values = (linear(f"attn_{name}", inner).reshape(len(x), HEADS, -1) for name in "qkv")
        queries, gates = np.split(gated, 2, -1)
        query, keys = _rotate(norm("attn_q_norm", queries))[-1], _rotate(norm("attn_k_norm", keys))
        weights = np.exp(np.einsum("hd,thd->ht", query, keys) / np.sqrt(query.shape[1]))
        attended = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values)
        x = x[-1] + linear("attn_output", (attended * _sigmoid(gates[-1])).ravel())
        inner = norm("post_attention_norm", x)
        gate = linear("ffn_gate", inner)
        return norm(
            "nextn.shared_head_norm", x + linear("ffn_down", gate * _sigmoid(gate) * linear("ffn_up", inner))
        )


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _rotate(x):
    """Apply RoPE to an array of shape (positions, heads, width)."""
    first, second = np.split(x, 2, -1)
    half = first.shape[-1]
    turned = (first + 1j * second) * np.exp(
        1j * np.arange(len(x))[:, None, None] / ROPE_BASE ** (np.arange(half) / half)
    )
    return np.concatenate((turned.real, turned.imag), -1).astype(np.float32)
