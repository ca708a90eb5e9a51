"""Tiny random models of the architectures that people run. libllama itself says which tensors each needs."""

# ruff: noqa: E501 (the tables read best in rows)

import os
import re
from ctypes import CFUNCTYPE, Structure, addressof, c_bool, c_char_p, c_int64, c_void_p

import gguf
import llama_cpp
import numpy as np

from corral.llama import library
from tests import tiny

LATENT = ("deepseek2", "glm-dsa", "kimi-linear", "glm5-next")
EXPERTS = (*LATENT, "qwen3moe", "qwen35moe", "qwen3next", "gpt-oss", "glm4moe", "llama4", "nemotron_h_moe", "minimax-m3", "qwen4exp")  # fmt: skip
NAMES = (*EXPERTS, "qwen3", "qwen35", "qwen35+mtp", "gemma4", "mistral3", "granitehybrid")
"""With `+mtp`, the model has a block for multi-token prediction."""
WITH_MTP_BLOCK = ("qwen35", "qwen35moe", "qwen3next", "nemotron_h_moe", "glm4moe", "deepseek2", "glm-dsa")
"""The architectures whose `+mtp` can draft. The head of `gemma4` is a file of its own, `gemma4-assistant`."""


def write(path, name, changes=None, keep=lambda tensor: True):
    """Write a model of one of `NAMES`, with `changes` to its metadata and the tensors to `keep`. Return its path."""
    arch, _, mtp = name.partition("+")
    keys, rng, tensors = _metadata(arch, bool(mtp)) | (changes or {}), np.random.default_rng(0), {}
    tiny.finish(start(path, arch, keys))
    for tensor, shape in (_assistant_shapes() if arch == "gemma4-assistant" else _shapes(path)).items():
        if re.search(r"\.(scale|input_scale)$|^cls", tensor) or ("rope_f" in tensor and "gemma4" not in arch):
            continue
        values = rng.normal(0, shape[-1] ** -0.5, shape)
        if len(shape) == 1 or "norm" in tensor:
            values = np.full(shape, float(not tensor.endswith("bias")))
        tensors[tensor] = -np.abs(values) / 10 if "ssm_a" in tensor and "alpha" not in tensor else values
    writer = start(path, arch, keys)
    for tensor, values in tensors.items():
        if keep(tensor):
            writer.add_tensor(tensor, values.astype(np.float32))
    tiny.finish(writer)
    return path


def write_with_side_head(folder, arch):
    """Write a model without its MTP head, and the head beside it as llama.cpp's converter does. Return both paths."""
    model, head = folder / f"{arch}.gguf", folder / f"mtp-{arch}.gguf"
    if arch == "gemma4":
        return write(model, arch), write(head, "gemma4-assistant")
    block = f"blk.{_metadata(arch, mtp=False)['block_count']}."
    return (
        write(model, f"{arch}+mtp", keep=lambda tensor: not tensor.startswith(block)),
        write(
            head, f"{arch}+mtp", keep=lambda tensor: tensor.startswith(block) or not tensor.startswith("blk.")
        ),
    )


def start(path, arch, keys):
    """Return a writer that has an architecture's metadata, and the tiny models' tokenizer and template."""
    writer, types = gguf.GGUFWriter(path, arch), gguf.GGUFValueType
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in keys.items():
        if isinstance(value, list):
            writer.add_key_value(
                f"{arch}.{key}", value, types.ARRAY, types.INT32 if "sections" in key else types.UINT32
            )
        else:
            adders[type(value)](f"{arch}.{key}", value)
    tiny.add_tokenizer(writer)
    writer.add_chat_template(tiny.CHATML)
    return writer


def _metadata(arch, mtp):
    if arch == "gemma4-assistant":
        return _metadata("gemma4", mtp=False) | {
            "block_count": 2, "nextn_predict_layers": 2, "embedding_length": 128, "embedding_length_out": 256,
            "attention.sliding_window_pattern": [1, 0], "attention.shared_kv_layers": 2,
        }  # fmt: skip
    width, inner = 128 if arch in LATENT else 256, 128
    heads = {"gemma4": 4, "glm5-next": 16}.get(arch, 1 if arch in LATENT else 2)
    layers = {"gemma4": 10, "llama4": 4, "nemotron_h_moe": 3}.get(arch, 2) + mtp
    head = width // heads
    keys = {
        "vocab_size": len(tiny.TOKENS), "context_length": 4096, "embedding_length": width, "block_count": layers,
        "leading_dense_block_count": 1, "feed_forward_length": inner, "full_attention_interval": 2, "logit_scale": 1.0,
        "attention.head_count": heads, "attention.head_count_kv": 2 if arch == "gemma4" else heads,
        "attention.layer_norm_epsilon": 1e-5, "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.q_lora_rank": 128, "attention.kv_lora_rank": 512, "rope.dimension_sections": [head // 4] * 4,
        "attention.indexer.head_count": 64, "attention.indexer.key_length": 128, "attention.indexer.top_k": 32,
        "attention.indexer.block_size": 4, "attention.indexer.kpool": 4, "attention.indexer.kpool_select_tail": True,
        "attention.indexer.local_blocks": 1, "ssm.inner_size": 256 if arch.startswith("qwen") else 2 * width,
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.time_step_rank": heads, "ssm.group_count": 2,
        "kda.head_dim": 128, "kda.safe_gate": True, "kda.gate_lower_bound": -5.0,
    }  # fmt: skip
    if arch == "gpt-oss":
        keys |= {"attention.sliding_window": 32, "attention.sliding_window_pattern": 2}
    if arch == "gemma4":
        keys |= {
            "attention.sliding_window": 32, "attention.sliding_window_pattern": [int((i + 1) % 5 != 0) for i in range(layers)],
            "embedding_length_per_layer_input": width // 2, "attention.shared_kv_layers": 5, "rope.freq_base_swa": 1e4,
            "attention.key_length_swa": head, "attention.value_length_swa": head, "attention.key_length": head, "attention.value_length": head,
        }  # fmt: skip
    if arch == "nemotron_h_moe":
        keys["feed_forward_length"] = [0, 0, *[inner] * (layers - 2)]
    if arch in ("nemotron_h_moe", "granitehybrid", "kimi-linear", "plamo2"):
        keys["attention.head_count"] = keys["attention.head_count_kv"] = [
            heads * (i != 1) for i in range(layers)
        ]
    if arch in LATENT:
        keys |= {
            "attention.key_length": 576, "attention.value_length": 512, "rope.dimension_count": 64,
            "attention.key_length_mla": 192, "attention.value_length_mla": 128,
        }  # fmt: skip
    if arch == "glm5-next":
        keys |= {"attention.head_count_kv": [1, 0], "attention.key_length": 512, "rope.dimension_count": 0}
    if arch == "plamo2":
        keys |= {"ssm.group_count": 0, "attention.key_length": head, "attention.value_length": head}
    if arch == "arwkv7":
        ranks = (f"attention.{name}_lora_rank" for name in ("decay", "iclr", "value_residual_mix", "gate"))
        keys |= {"wkv.head_size": head, "token_shift_count": 1} | dict.fromkeys(ranks, 32)
    if arch == "moshi":
        keys["attention.sliding_window"] = 32
    if arch == "minimax-m3":
        keys |= {"rope.dimension_count": 64, "attention.indexer.head_count": heads}
    if arch in ("qwen4exp", "glm5-next"):
        keys |= {
            "hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 2, "hyper_connection.epsilon": 1e-6,
            "hyper_connection.low_rank": 8, "attention.compress_ratios": [4] * layers,
        }  # fmt: skip
    if arch in EXPERTS:
        keys |= {
            "expert_feed_forward_length": inner, "expert_shared_feed_forward_length": inner // 2, "expert_count": 2,
            "expert_used_count": 2, "expert_shared_count": 1, "expert_gating_func": 2, "interleave_moe_layer_step": 2,
        }  # fmt: skip
    return keys | ({"nextn_predict_layers": 1} if mtp else {})


def _assistant_shapes():
    """Return the tensors of Gemma's assistant. libllama aborts when asked, on two optional ones that have no shape."""
    norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    layer = dict.fromkeys(norms, (128,)) | dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (128, 128))
    layer |= {
        "attn_q": (256, 128),
        "attn_output": (128, 256),
        "attn_q_norm": (64,),
        "layer_output_scale": (1,),
    }
    shapes = {"token_embd": (len(tiny.TOKENS), 128), "output_norm": (128,), "rope_freqs": (32,)}
    shapes |= {"nextn.pre_projection": (128, 512), "nextn.post_projection": (256, 128)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


class _InitParams(Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


def _shapes(path):
    """Return the shape of each tensor that libllama asks for, given the metadata in `path`."""
    found, visitor = {}, CFUNCTYPE(None, c_void_p, c_void_p)

    def visit(tensor, _):
        sizes = list((c_int64 * 4).from_address(tensor + 16))
        while len(sizes) > 1 and sizes[-1] == 1:
            sizes.pop()
        found[library.bind("ggml_get_name", c_char_p, c_void_p)(tensor).decode()] = sizes[::-1]

    library.start()
    params = llama_cpp.llama_model_default_params()
    no_gpu = c_void_p()
    params.use_extra_bufts, params.load_mtp, params.devices = False, True, addressof(no_gpu)
    header = library.bind("gguf_init_from_file", c_void_p, c_char_p, _InitParams)(
        os.fsencode(path), _InitParams(True)
    )
    load = library.bind("llama_model_init_from_user", c_void_p, c_void_p, visitor, c_void_p, type(params))
    assert load(header, visitor(visit), None, params), library.take_error()
    return found
