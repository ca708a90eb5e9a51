"""Recognises the GGUF files that Ollama rewrites while it loads them, and that llama.cpp fails on or misreads.

The signs are those that Ollama's `llama/compat` looks for. A file of the same architecture from llama.cpp's own
converter has none of them.
"""

from corral.catalog.weights.header import Header

_ARCHITECTURES = ("gptoss", "qwen25vl", "olmo3", "glm4moelite", "glmocr", "deepseekocr", "nemotron_h_omni")
_FOREIGN_TENSORS = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")
_TENSORS = {
    "gemma3": ("dense.0.weight",),
    "laguna": ("blk.0.attn_g.weight",),
    "lfm2": ("output_norm.weight",),
    "nemotron_h_moe": ("blk.0.ffn_latent_in.weight", "blk.1.ffn_latent_in.weight"),
    "qwen3next": ("blk.0.ssm_dt",),
}
_QWEN35_KEYS = ("vision.block_count", "image_token_id", "ssm.v_head_reordered", "rope.mrope_interleaved")
_KEYS = {
    "gemma3": ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"),
    "laguna": ("rope.swa.dimension_count", "rope.swa.freq_base"),
    "mistral3": ("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),
    "qwen35": _QWEN35_KEYS,
    "qwen35moe": _QWEN35_KEYS,
}
_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
_LLAMA3_BOS = 128000


def evidence(header: Header) -> str | None:
    architecture = str(header.metadata["general.architecture"])
    if architecture in _ARCHITECTURES:
        return f"the architecture {architecture}"
    for name in header.tensors:
        if name.startswith(_FOREIGN_TENSORS) or name in _TENSORS.get(architecture, ()):
            return f"the tensor {name}"
    for key in _KEYS.get(architecture, ()):
        if f"{architecture}.{key}" in header.metadata:
            return f"the key {architecture}.{key}"
    if architecture == "gemma4" and header.metadata.get("tokenizer.ggml.model") == "llama":
        return "another model's kind of tokenizer"
    if architecture == "gemma3n" and _has_two_vocabularies(header):
        return "embeddings for two sizes of vocabulary"
    return f"{_CHARACTER_MAP} as text" if _CHARACTER_MAP in header.text_arrays else None


def lacks_llama3_splitting(header: Header) -> bool:
    """Without the pre-tokenizer's name, llama.cpp splits text as GPT-2 does, and the replies get worse."""
    is_llama3 = header.metadata["general.architecture"] == "llama" and (
        header.integer("tokenizer.ggml.bos_token_id") == _LLAMA3_BOS
    )
    return is_llama3 and header.metadata.get("tokenizer.ggml.pre", "") in ("", "default")


def _has_two_vocabularies(header: Header) -> bool:
    width, layers, layer_width = (
        header.integer(f"gemma3n.{key}") or 0
        for key in ("embedding_length", "block_count", "embedding_length_per_layer_input")
    )
    whole, by_layer = (header.tensors.get(f"{name}token_embd.weight", 0) for name in ("", "per_layer_"))
    return bool(by_layer and layer_width) and whole * layers * layer_width != by_layer * width
