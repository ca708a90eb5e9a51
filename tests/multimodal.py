"""Tiny multimodal projectors with random weights, tiny M-RoPE models for Qwen's projector, and test images."""

import io
from unittest import mock

import gguf
import numpy as np
from PIL import Image

from tests import tiny
from tests.tiny import ATTENTION, HEAD_NORMS, HEADS, MLP, WIDTH

VISION_WIDTH, PATCH = 32, 4
SECTIONS = {"rope.dimension_sections": [4, 6, 6, 0]}
QWEN35 = {name: shape for name, shape in MLP.items() if name != "ffn_norm"} | {
    "post_attention_norm": (WIDTH,)
}
DELTA_NET = {
    "attn_qkv": (3 * WIDTH, WIDTH),
    "attn_gate": (WIDTH, WIDTH),
    "ssm_conv1d": (3 * WIDTH, 4),
    "ssm_dt.bias": (HEADS,),
    "ssm_a": (HEADS,),
    "ssm_beta": (HEADS, WIDTH),
    "ssm_alpha": (HEADS, WIDTH),
    "ssm_norm": (WIDTH // HEADS,),
    "ssm_out": (WIDTH, WIDTH),
}
DELTA_NET_SIZES = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": WIDTH,
    "ssm.state_size": WIDTH // HEADS,
    "ssm.time_step_rank": HEADS,
    "ssm.group_count": HEADS,
    "full_attention_interval": 2,
}
GATED_ATTENTION = ATTENTION | HEAD_NORMS | {"attn_q": (2 * WIDTH, WIDTH)}
# These have the form of `tiny.KINDS`.
MROPE_KINDS = {
    "dense": ("qwen2vl", [ATTENTION | MLP] * 2, SECTIONS),
    "hybrid": ("qwen35", [QWEN35 | DELTA_NET, QWEN35 | GATED_ATTENTION], SECTIONS | DELTA_NET_SIZES),
}

ENCODER = {"v.patch_embd.weight": (VISION_WIDTH, 3, PATCH, PATCH)} | {
    f"v.blk.0.{name}.{part}": (VISION_WIDTH, VISION_WIDTH)
    if part == "weight" and "ln" not in name
    else (VISION_WIDTH,)
    for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down", "ln1", "ln2")
    for part in ("weight", "bias")
}
# For each type of projector: its own tensors and metadata.
PROJECTORS = {
    # Every image becomes 16 cells that all attend to each other.
    "gemma3": (
        {
            "v.position_embd.weight": (64, VISION_WIDTH),
            "mm.input_projection.weight": (VISION_WIDTH, WIDTH),
            "mm.soft_emb_norm.weight": (VISION_WIDTH,),
        },
        {"projector.scale_factor": 2},
    ),
    # Each 8x8 pixels become a cell, up to 64. The cells are causal, and get M-RoPE positions if the model uses them.
    "qwen2vl_merger": (
        {
            "v.patch_embd.weight.1": (VISION_WIDTH, 3, PATCH, PATCH),
            "mm.0.weight": (VISION_WIDTH, 4 * VISION_WIDTH),
            "mm.0.bias": (VISION_WIDTH,),
            "mm.2.weight": (WIDTH, VISION_WIDTH),
            "mm.2.bias": (WIDTH,),
        },
        {"image_min_pixels": 4 * 64, "image_max_pixels": 64 * 64},
    ),
}


def write_mrope_model(path, kind="dense"):
    with mock.patch.dict(tiny.KINDS, MROPE_KINDS):
        return tiny.write(path, kind)


def write_projector(path, kind="gemma3", seed=0):
    """Write a projector that works with any tiny model, and return its path."""
    tensors, own = PROJECTORS[kind]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", kind)
    writer.add_bool("clip.has_vision_encoder", True)
    sizes = {
        "embedding_length": VISION_WIDTH,
        "feed_forward_length": VISION_WIDTH,
        "projection_dim": WIDTH,
        "block_count": 1,
        "attention.head_count": 2,
        "image_size": 8 * PATCH,
        "patch_size": PATCH,
    }
    for key, value in (sizes | own).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    rng = np.random.default_rng(seed)
    for name, shape in (ENCODER | tensors).items():
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if len(shape) == 1:
            weights = np.full(shape, name.endswith("weight"))
        writer.add_tensor(name, weights.astype(np.float32))
    tiny.finish(writer)
    return path


def saved(picture, format="PNG", **options):
    """Return the bytes of a PIL image's file."""
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def noise(seed=0, size=(48, 32)):
    """Return the bytes of a PNG file of random pixels."""
    return saved(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)))
