"""GGUF files that are whole and have a model's headers, but are too empty to run."""

import gguf
import numpy as np

from tests import tiny


def write_gguf(
    path, architecture="llama", tensors=("a", "b"), rows=8, parts=1, tokens=("one", "two"), **keys
):
    """Write a GGUF model with these metadata keys, and return the path of its first part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=len(tensors) // parts if parts > 1 else 0)
    writer.add_context_length(2048)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_token_list(list(tokens))
    writer.add_token_scores([0.0, 1.0])
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    random = np.random.default_rng(list(path.name.encode()))
    quant = gguf.GGMLQuantizationType.Q8_0
    for name in tensors:
        writer.add_tensor(name, gguf.quantize(random.random((rows, 512), np.float32), quant), raw_dtype=quant)
    tiny.finish(writer)
    return writer.format_shard_names(path)[0]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
