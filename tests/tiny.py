"""Tiny GGUF models with random weights. They run the real library in milliseconds."""

import string

import gguf
import numpy as np

WIDTH, HEADS, FEED_FORWARD, LAYERS = 64, 2, 96, 2
WINDOW = 24
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
WORDS = ["▁", *string.ascii_letters, "re", "red", "▁g", "ee", "een", "▁b", "ue"]
TOKENS = ["<unk>", *CONTROLS, "<|marker|>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
IM_END, MARKER = TOKENS.index("<|im_end|>"), TOKENS.index("<|marker|>")
FIRST_WORD = TOKENS.index("a")

ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
MLP = {
    "attn_norm": (WIDTH,),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (FEED_FORWARD, WIDTH),
    "ffn_up": (FEED_FORWARD, WIDTH),
    "ffn_down": (WIDTH, FEED_FORWARD),
}
HEAD_NORMS = {"attn_q_norm": (WIDTH // HEADS,), "attn_k_norm": (WIDTH // HEADS,)}
GEMMA = ATTENTION | MLP | HEAD_NORMS | {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
CONVOLUTION = MLP | {
    "shortconv.conv": (WIDTH, 4),
    "shortconv.in_proj": (3 * WIDTH, WIDTH),
    "shortconv.out_proj": (WIDTH, WIDTH),
}
MAMBA = {
    "attn_norm": (WIDTH,),
    "ssm_in": (4 * WIDTH, WIDTH),
    "ssm_conv1d": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x": (4 + 2 * 16, 2 * WIDTH),
    "ssm_dt": (2 * WIDTH, 4),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, 16),
    "ssm_d": (2 * WIDTH,),
    "ssm_out": (WIDTH, 2 * WIDTH),
}
LFM2 = {"shortconv.l_cache": 4, "attention.head_count_kv": [0, HEADS]}
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 4}

# For each kind of KV cache or recurrent state: an architecture that has it, its layers, and its own metadata.
KINDS = {
    "dense": ("llama", [ATTENTION | MLP] * LAYERS, {}),
    "window": ("gemma3", [GEMMA] * LAYERS, {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}),
    "recurrent": ("mamba", [MAMBA] * LAYERS, SSM),
    "hybrid": ("lfm2", [CONVOLUTION, ATTENTION | MLP | HEAD_NORMS], LFM2),
    "hybrid-window": ("lfm2", [CONVOLUTION, ATTENTION | MLP | HEAD_NORMS], LFM2 | {"attention.sliding_window": WINDOW}),
}  # fmt: skip


def write(path, kind="dense", *, template=CHATML, metadata=None, composes=False, seed=0, temperature=None):
    """Write a tiny model of one of `KINDS`, and return its path. `composes` makes its tokenizer apply NFC."""
    architecture, layers, own = KINDS[kind]
    writer = gguf.GGUFWriter(path, architecture)
    common = {
        "context_length": 4096,
        "embedding_length": WIDTH,
        "block_count": LAYERS,
        "feed_forward_length": FEED_FORWARD,
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS,
    }
    for key, value in (common | own | (metadata or {})).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    add_tokenizer(writer)
    writer.add_bool("tokenizer.ggml.normalizer.nfc", composes)
    if temperature is not None:
        writer.add_sampling_temp(temperature)
    if template:
        writer.add_chat_template(template)

    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd": (len(TOKENS), WIDTH), final_norm: (WIDTH,), "output": (len(TOKENS), WIDTH)}
    shapes |= {f"blk.{i}.{name}": shape for i, layer in enumerate(layers) for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        weights = np.ones(shape) if len(shape) == 1 else rng.normal(0, shape[-1] ** -0.5, shape)
        if name.endswith("ssm_a"):
            weights = -np.abs(weights) / 10
        whole_name = name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight"
        writer.add_tensor(whole_name, weights.astype(np.float32))
    finish(writer)
    return path


def write_lora(path, *, architecture="llama", seed=1):
    """Write a LoRA adapter of rank 4 for the first layer's attention, and return its path."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4)
    rng = np.random.default_rng(seed)
    for name in ("attn_k", "attn_v"):
        for half, shape in (("a", (4, WIDTH)), ("b", (WIDTH, 4))):
            writer.add_tensor(
                f"blk.0.{name}.weight.lora_{half}", rng.normal(0, 0.3, shape).astype(np.float32)
            )
    finish(writer)
    return path


def finish(writer):
    """Write out everything that was added to a `GGUFWriter`, and close it."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer):
    kinds = gguf.TokenType
    types = [kinds.UNKNOWN, *[kinds.CONTROL] * len(CONTROLS), kinds.USER_DEFINED, *[kinds.BYTE] * 256]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types(types + [kinds.NORMAL] * len(WORDS))
    writer.add_token_scores([float(len(token)) for token in TOKENS])
    writer.add_bos_token_id(TOKENS.index("<s>"))
    writer.add_eos_token_id(IM_END)
    writer.add_add_space_prefix(False)
