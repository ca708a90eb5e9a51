"""The architectures that Corral converts, as data: their tensors, their GGUF keys and their supported settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

Layout = Literal["same", "transposed", "rotary", "unpadded"]
"""How a tensor is rearranged for llama.cpp: not at all, transposed, permuted for RoPE, or without `PADDING_ROWS`."""

PADDING_ROWS = 2
"""The first rows of RoBERTa's position embedding, which no token uses. Its positions start after the padding id."""


@dataclass(frozen=True)
class Weight:
    """One module of the checkpoint and the GGUF tensor that it becomes. `{}` in a name stands for the layer."""

    source: str
    """The module's name in the checkpoint, without the architecture's prefix and without `.weight`."""
    target: str
    """The tensor's name in the GGUF file, without `.weight`."""
    shape: str
    """The names of the tensor's dimensions in the GGUF file, rows first. `Config.sizes` gives their values."""
    bias: bool = False
    """Whether llama.cpp applies a bias here, if the checkpoint has one."""
    layout: Layout = "same"
    precision: Literal["F16", "F32"] | None = None
    """The type that the tensor always gets, whichever quant was asked for."""


@dataclass(frozen=True)
class Architecture:
    """How the checkpoints of one transformers class map to an architecture of llama.cpp."""

    name: str
    """The architecture's name in llama.cpp."""
    task: Literal["generate", "embed", "rerank"]
    prefix: str
    """The prefix that a checkpoint may put before its tensors' names."""
    weights: tuple[Weight, ...]
    ignored: tuple[str, ...]
    """The endings of tensor names that inference does not need. Any other unexpected tensor is refused."""
    keys: Mapping[str, str]
    """Maps each GGUF key to the field of `Config` that fills it."""
    accepted: Mapping[str, tuple[object, ...]]
    """Maps a config.json key to the values that llama.cpp supports, which always include transformers' default."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """The class's own defaults, where they differ from those of `Config`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps a config.json key to the field of `Config` that it means."""
    rope_types: tuple[str, ...] = ()
    """The kinds of RoPE scaling that llama.cpp supports here. It is empty for a model without RoPE."""
    default_quant: str = "Q8_0"


_SIZE_KEYS = {
    "{arch}.context_length": "max_position_embeddings",
    "{arch}.embedding_length": "hidden_size",
    "{arch}.feed_forward_length": "intermediate_size",
    "{arch}.block_count": "num_hidden_layers",
    "{arch}.attention.head_count": "num_attention_heads",
}
_LAYER_NORM_KEYS = {**_SIZE_KEYS, "{arch}.attention.layer_norm_epsilon": "layer_norm_eps"}
# llama.cpp has one GELU for these models, the tanh approximation; the exact one is within 0.001 of it.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def _decoder_weights(*, query_key_layout: Layout, all_biases: bool) -> tuple[Weight, ...]:
    return (
        Weight("embed_tokens", "token_embd", "vocabulary width"),
        Weight("norm", "output_norm", "width"),
        Weight("layers.{}.input_layernorm", "blk.{}.attn_norm", "width"),
        Weight(
            "layers.{}.self_attn.q_proj", "blk.{}.attn_q", "queries width", bias=True, layout=query_key_layout
        ),
        Weight(
            "layers.{}.self_attn.k_proj", "blk.{}.attn_k", "keys width", bias=True, layout=query_key_layout
        ),
        Weight("layers.{}.self_attn.v_proj", "blk.{}.attn_v", "keys width", bias=True),
        Weight("layers.{}.self_attn.o_proj", "blk.{}.attn_output", "width queries", bias=all_biases),
        Weight("layers.{}.post_attention_layernorm", "blk.{}.ffn_norm", "width"),
        Weight("layers.{}.mlp.gate_proj", "blk.{}.ffn_gate", "inner width", bias=all_biases),
        Weight("layers.{}.mlp.up_proj", "blk.{}.ffn_up", "inner width", bias=all_biases),
        Weight("layers.{}.mlp.down_proj", "blk.{}.ffn_down", "width inner", bias=all_biases),
    )


LLAMA = Architecture(
    name="llama",
    task="generate",
    prefix="model.",
    weights=_decoder_weights(query_key_layout="rotary", all_biases=True),
    ignored=("rotary_emb.inv_freq",),
    keys={
        **_SIZE_KEYS,
        "{arch}.attention.head_count_kv": "num_key_value_heads",
        "{arch}.attention.key_length": "head_dim",
        "{arch}.attention.value_length": "head_dim",
        "{arch}.attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "{arch}.rope.dimension_count": "head_dim",
    },
    accepted={"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,), "is_causal": (True,)},
    rope_types=("default", "linear", "yarn", "llama3"),
)

QWEN2 = replace(
    LLAMA,
    name="qwen2",
    # llama.cpp's Qwen2 assumes that heads times head size equals the hidden size.
    weights=tuple(
        replace(weight, shape=weight.shape.replace("queries", "width"))
        for weight in _decoder_weights(query_key_layout="same", all_biases=False)
    ),
    accepted={**LLAMA.accepted, "use_sliding_window": (False,)},
    rope_types=("default", "linear", "yarn"),
)

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    weights=(
        *_decoder_weights(query_key_layout="same", all_biases=False),
        Weight("layers.{}.self_attn.q_norm", "blk.{}.attn_q_norm", "head"),
        Weight("layers.{}.self_attn.k_norm", "blk.{}.attn_k_norm", "head"),
    ),
    defaults={"head_dim": 128},
)

GPT2 = Architecture(
    name="gpt2",
    task="generate",
    prefix="transformer.",
    weights=(
        # This is also the output layer, where a few huge activations make Q8_0 too coarse for GPT-2's logits.
        Weight("wte", "token_embd", "vocabulary width", precision="F16"),
        Weight("wpe", "position_embd", "positions width", precision="F32"),
        Weight("ln_f", "output_norm", "width", bias=True),
        Weight("h.{}.ln_1", "blk.{}.attn_norm", "width", bias=True),
        Weight("h.{}.attn.c_attn", "blk.{}.attn_qkv", "fused width", bias=True, layout="transposed"),
        Weight("h.{}.attn.c_proj", "blk.{}.attn_output", "width width", bias=True, layout="transposed"),
        Weight("h.{}.ln_2", "blk.{}.ffn_norm", "width", bias=True),
        Weight("h.{}.mlp.c_fc", "blk.{}.ffn_up", "inner width", bias=True, layout="transposed"),
        Weight("h.{}.mlp.c_proj", "blk.{}.ffn_down", "width inner", bias=True, layout="transposed"),
    ),
    ignored=(".attn.bias", ".attn.masked_bias"),
    keys=_LAYER_NORM_KEYS,
    accepted={
        "activation_function": _GELUS,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    defaults={"tie_word_embeddings": True, "layer_norm_eps": 1e-5},
    aliases={
        "n_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
    },
)

BERT_EMBEDDER = Architecture(
    name="bert",
    task="embed",
    prefix="bert.",
    weights=(
        Weight("embeddings.word_embeddings", "token_embd", "vocabulary width"),
        Weight("embeddings.position_embeddings", "position_embd", "positions width", precision="F32"),
        Weight("embeddings.token_type_embeddings", "token_types", "segments width", precision="F32"),
        Weight("embeddings.LayerNorm", "token_embd_norm", "width", bias=True),
        Weight("encoder.layer.{}.attention.self.query", "blk.{}.attn_q", "width width", bias=True),
        Weight("encoder.layer.{}.attention.self.key", "blk.{}.attn_k", "width width", bias=True),
        Weight("encoder.layer.{}.attention.self.value", "blk.{}.attn_v", "width width", bias=True),
        Weight("encoder.layer.{}.attention.output.dense", "blk.{}.attn_output", "width width", bias=True),
        Weight("encoder.layer.{}.attention.output.LayerNorm", "blk.{}.attn_output_norm", "width", bias=True),
        Weight("encoder.layer.{}.intermediate.dense", "blk.{}.ffn_up", "inner width", bias=True),
        Weight("encoder.layer.{}.output.dense", "blk.{}.ffn_down", "width inner", bias=True),
        Weight("encoder.layer.{}.output.LayerNorm", "blk.{}.layer_output_norm", "width", bias=True),
    ),
    ignored=("embeddings.position_ids", "pooler.dense.weight", "pooler.dense.bias"),
    keys={
        **_LAYER_NORM_KEYS,
        "{arch}.attention.causal": "is_decoder",
        "tokenizer.ggml.token_type_count": "type_vocab_size",
    },
    accepted={"hidden_act": _GELUS, "position_embedding_type": ("absolute",), "is_decoder": (False,)},
    default_quant="F16",
)

BERT_RERANKER = replace(
    BERT_EMBEDDER,
    task="rerank",
    weights=(
        *BERT_EMBEDDER.weights,
        # llama.cpp applies `cls`, then tanh, then `cls.output`: just what BERT's pooler and classifier do.
        Weight("pooler.dense", "cls", "width width", bias=True, precision="F32"),
        Weight("classifier", "cls.output", "scores width", bias=True, precision="F32"),
    ),
    ignored=("embeddings.position_ids",),
)

XLM_ROBERTA_EMBEDDER = replace(
    BERT_EMBEDDER,
    prefix="roberta.",
    weights=tuple(
        replace(weight, layout="unpadded") if weight.target == "position_embd" else weight
        for weight in BERT_EMBEDDER.weights
    ),
    ignored=(
        *BERT_EMBEDDER.ignored,
        "lm_head.bias",
        *(
            f"lm_head.{name}.{part}"
            for name in ("dense", "layer_norm", "decoder")
            for part in ("weight", "bias")
        ),
    ),
    accepted={**BERT_EMBEDDER.accepted, "pad_token_id": (PADDING_ROWS - 1,)},
)

XLM_ROBERTA_RERANKER = replace(
    XLM_ROBERTA_EMBEDDER,
    task="rerank",
    weights=(
        *XLM_ROBERTA_EMBEDDER.weights,
        Weight("classifier.dense", "cls", "width width", bias=True, precision="F32"),
        Weight("classifier.out_proj", "cls.output", "scores width", bias=True, precision="F32"),
    ),
)

ARCHITECTURES = {
    "LlamaForCausalLM": LLAMA,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen3ForCausalLM": QWEN3,
    "GPT2LMHeadModel": GPT2,
    "BertModel": BERT_EMBEDDER,
    "BertForSequenceClassification": BERT_RERANKER,
    "XLMRobertaModel": XLM_ROBERTA_EMBEDDER,
    "XLMRobertaForMaskedLM": XLM_ROBERTA_EMBEDDER,
    "XLMRobertaForSequenceClassification": XLM_ROBERTA_RERANKER,
}
"""The supported architectures, by the class name in config.json."""
