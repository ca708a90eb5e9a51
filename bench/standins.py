"""Writes stand-ins: models with the shapes of popular ones, Qwen2's vocabulary and random Q4_0 weights.

A stand-in costs what the real model costs. Its replies are random words, so it measures steps, sampling and
placement, and says nothing about how often a draft is accepted.
"""

import argparse
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

VOCAB = Path(".peer/source/vendor/llama.cpp/models/ggml-vocab-qwen2.gguf")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Q4 = gguf.GGMLQuantizationType.Q4_0
# A Q4_0 block has a scale of two bytes and 32 weights of four bits, whose deviation is this when they are random.
BLOCK_BYTES, BLOCK_WEIGHTS, NIBBLE_DEVIATION = 18, 32, 4.6

Shapes = dict[str, tuple[int, ...]]
"""The shape of each tensor of a layer."""


class StandIn(NamedTuple):
    architecture: str
    metadata: dict[str, Any]
    layers: list[Shapes]


class Sizes(NamedTuple):
    """The sizes of a transformer, from which its metadata and its layers' shapes follow."""

    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int

    def metadata(self) -> dict[str, Any]:
        return {
            "context_length": 40960,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
        }

    def attention(self, *, gated: bool = False) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_norm": (self.width,),
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
            "attn_q": (2 * queries if gated else queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
        }

    def mlp(self, norm: str = "ffn_norm") -> Shapes:
        up = (self.inner, self.width)
        return {norm: (self.width,), "ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]}


def dense(sizes: Sizes, layers: int) -> StandIn:
    return StandIn("qwen3", sizes.metadata(), [sizes.attention() | sizes.mlp()] * layers)


def moe_30b() -> StandIn:
    sizes = Sizes(width=2048, inner=6144, heads=32, kv_heads=4, head_size=128)
    metadata = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    experts: Shapes = {
        "ffn_norm": (2048,),
        "ffn_gate_inp": (128, 2048),
        "ffn_gate_exps": (128, 768, 2048),
        "ffn_up_exps": (128, 768, 2048),
        "ffn_down_exps": (128, 2048, 768),
    }
    return StandIn("qwen3moe", sizes.metadata() | metadata, [sizes.attention() | experts] * 48)


def hybrid_9b() -> StandIn:
    sizes = Sizes(width=4096, inner=12288, heads=16, kv_heads=4, head_size=256)
    metadata = {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 4096,
        "ssm.state_size": 128,
        "ssm.time_step_rank": 32,
        "ssm.group_count": 16,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.dimension_count": 64,
        "full_attention_interval": 4,
    }
    delta_net: Shapes = {
        "attn_norm": (4096,),
        "attn_qkv": (8192, 4096),
        "attn_gate": (4096, 4096),
        "ssm_conv1d": (8192, 4),
        "ssm_dt.bias": (32,),
        "ssm_a": (32,),
        "ssm_beta": (32, 4096),
        "ssm_alpha": (32, 4096),
        "ssm_norm": (128,),
        "ssm_out": (4096, 4096),
    }
    mlp = sizes.mlp("post_attention_norm")
    layers = [delta_net | mlp] * 3 + [sizes.attention(gated=True) | mlp]
    return StandIn("qwen35", sizes.metadata() | metadata, layers * 8)


# These follow Qwen3-0.6B, -1.7B, -8B and -30B-A3B, and Qwen3.5-9B. `bare` is little but a vocabulary, so its steps
# are as short on a CPU as a real model's on a GPU, and its time is the server's own.
STAND_INS = {
    "bare": dense(Sizes(width=32, inner=32, heads=1, kv_heads=1, head_size=32), layers=1),
    "dense-0.6b": dense(Sizes(width=1024, inner=3072, heads=16, kv_heads=8, head_size=128), layers=28),
    "dense-1.7b": dense(Sizes(width=2048, inner=6144, heads=16, kv_heads=8, head_size=128), layers=28),
    "dense-8b": dense(Sizes(width=4096, inner=12288, heads=32, kv_heads=8, head_size=128), layers=36),
    "moe-30b": moe_30b(),
    "hybrid-9b": hybrid_9b(),
}


@cache
def random_blocks(shape: tuple[int, ...], gain: float) -> np.ndarray:
    """Make Q4_0 blocks whose weights have a deviation of gain / sqrt(inputs). Tensors of one shape share them."""
    rng, count = np.random.default_rng(shape), int(np.prod(shape)) // BLOCK_WEIGHTS
    blocks = rng.integers(0, 256, (count, BLOCK_BYTES), np.uint8)
    scales = rng.choice([-1, 1], count) * (gain * shape[-1] ** -0.5 / NIBBLE_DEVIATION)
    blocks[:, :2] = scales.astype(np.float16).view(np.uint8).reshape(-1, 2)
    return blocks.reshape(*shape[:-1], -1)


def add_vocabulary(writer: gguf.GGUFWriter, vocab: Path) -> list[str]:
    """Copy the tokenizer from a GGUF file, and return its tokens."""
    fields = gguf.GGUFReader(vocab).fields
    tokens: list[str] = fields["tokenizer.ggml.tokens"].contents()
    writer.add_tokenizer_model(fields["tokenizer.ggml.model"].contents())
    if pre := fields.get("tokenizer.ggml.pre"):
        writer.add_tokenizer_pre(pre.contents())
    writer.add_token_list(tokens)
    writer.add_token_types(fields["tokenizer.ggml.token_type"].contents())
    writer.add_token_merges(fields["tokenizer.ggml.merges"].contents())
    own_end = fields["tokenizer.ggml.eos_token_id"].contents()
    writer.add_eos_token_id(tokens.index("<|im_end|>") if "<|im_end|>" in tokens else own_end)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML)
    return tokens


def add_layer(writer: gguf.GGUFWriter, index: int, layer: Shapes) -> None:
    for tensor, shape in layer.items():
        name = f"blk.{index}.{tensor}" + ("" if tensor in ("ssm_a", "ssm_dt.bias") else ".weight")
        if len(shape) == 1:
            writer.add_tensor(name, np.full(shape, -0.1 if tensor == "ssm_a" else 1, np.float32))
        elif tensor in ("ffn_gate_inp", "ssm_conv1d"):
            weights = np.random.default_rng(index).normal(0, shape[-1] ** -0.5, shape)
            writer.add_tensor(name, weights.astype(np.float32))
        else:
            writer.add_tensor(name, random_blocks(shape, 1), raw_dtype=Q4)


def write(name: str, folder: Path, vocab: Path, depth: int | None = None) -> Path:
    """Write a stand-in, or only its first `depth` layers, unless the folder has it. Return its path."""
    path = folder / (f"{name}-{depth}-layers.gguf" if depth else f"{name}.gguf")
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    architecture, metadata, layers = STAND_INS[name]
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), architecture)
    for key, value in (metadata | {"block_count": len(layers[:depth])}).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    tokens, width = add_vocabulary(writer, vocab), metadata["embedding_length"]
    output = random_blocks((len(tokens), width), 3).copy()
    output[[not re.fullmatch("[Ġ▁][a-z]+", token) for token in tokens]] = (
        0  # Only whole words get a high logit.
    )
    writer.add_tensor("output.weight", output, raw_dtype=Q4)
    writer.add_tensor("token_embd.weight", random_blocks((len(tokens), width), 4 * width**0.5), raw_dtype=Q4)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for index, layer in enumerate(layers[:depth]):
        add_layer(writer, index, layer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=STAND_INS)
    parser.add_argument("--vocab", type=Path, default=VOCAB)
    parser.add_argument("--layers", type=int, help="Keep only the first ones.")
    args = parser.parse_args()
    for name in args.names:
        print(write(name, args.folder, args.vocab, args.layers))


if __name__ == "__main__":
    main()
