"""Builds the simulated GPUs of `simulated_gpu.c`, and writes models of real sizes to place on them."""

import subprocess
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from tests import architectures, tiny

_ATTENTION = {
    "attn_norm": (2048,), "attn_q_norm": (128,), "attn_k_norm": (128,), "ffn_norm": (2048,),
    "attn_q": (4096, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048), "attn_output": (2048, 4096),
}  # fmt: skip
_DENSE = {"ffn_gate": (6144, 2048), "ffn_up": (6144, 2048), "ffn_down": (2048, 6144)}
_EXPERTS = {
    "ffn_gate_inp": (128, 2048), "ffn_gate_exps": (128, 768, 2048), "ffn_up_exps": (128, 768, 2048),
    "ffn_down_exps": (128, 2048, 768),
}  # fmt: skip


def build(folder, headers):
    """Compile the backend in a folder, and return its path. `headers` is a folder with ggml-backend-impl.h."""
    package, backend = Path(llama_cpp.__file__).parent, folder / "simulated_gpu.so"
    includes = [f"-I{package.parent / 'include'}", f"-I{headers}"]
    libraries = [f"-L{package / 'lib'}", "-lggml-base", "-lggml-cpu"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", backend, *libraries], check=True)
    return backend


def environment(backend, folder, *mib, hidden_mib=0):
    """Return the variables that give a new process cards of these sizes. Processes with one folder share them."""
    return {
        "GGML_BACKEND_PATH": str(backend),
        "SIMULATED_GPU_MIB": ",".join(map(str, mib)),
        "SIMULATED_GPU_HIDDEN_MIB": str(hidden_mib),
        "SIMULATED_GPU_FOLDER": str(folder),
    }


def held_bytes(folder, pid, card=0):
    """Return what a process has really allocated on a card."""
    return int((folder / f"{card}-{pid}").read_text())


def write_hollow(path, *, experts, layers=48):
    """Write a Q4_0 model with the layers of Qwen3-30B-A3B, or dense ones as wide. The weights are a file's hole."""
    keys = {
        "context_length": 40960, "embedding_length": 2048, "feed_forward_length": 6144, "block_count": layers,
        "attention.head_count": 32, "attention.head_count_kv": 4, "attention.key_length": 128,
        "attention.value_length": 128, "attention.layer_norm_rms_epsilon": 1e-6,
    }  # fmt: skip
    if experts:
        keys |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    writer = architectures.start(path, "qwen3moe" if experts else "qwen3", keys)
    layer, vocab = _ATTENTION | (_EXPERTS if experts else _DENSE), len(tiny.TOKENS)
    shapes = {"token_embd": (vocab, 2048), "output": (vocab, 2048), "output_norm": (2048,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    size = 0
    for name, shape in shapes.items():
        is_plain = len(shape) == 1 or name.endswith("ffn_gate_inp")
        kind = gguf.GGMLQuantizationType.F32 if is_plain else gguf.GGMLQuantizationType.Q4_0
        tensor_bytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), tensor_bytes, kind)
        size += tensor_bytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + size)
    return path
