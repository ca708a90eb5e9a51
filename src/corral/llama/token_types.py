"""Input embeddings for BERT's pairs. libllama gives every token type 0, but a pair's second half is type 1."""

import numpy as np

from corral.core.errors import ModelError
from corral.core.types import Floats
from corral.llama.model import Model


class SegmentEmbeddings:
    def __init__(self, model: Model) -> None:
        import gguf  # Slow to import, and only rerankers need it.

        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model.path).tensors}
        if not {"token_embd.weight", "token_types.weight"} <= tensors.keys():
            raise ModelError(
                f"{model.path} lacks BERT's token tables. Use the model's safetensors repository."
            )
        self._dequantize = gguf.dequantize
        self._tokens, types = tensors["token_embd.weight"], tensors["token_types.weight"]
        first, second = gguf.dequantize(types.data, types.tensor_type)[:2]
        self._second_minus_first = second - first

    @classmethod
    def if_needed(cls, model: Model) -> "SegmentEmbeddings | None":
        types = int(model.metadata("tokenizer.ggml.token_type_count") or 0)
        return cls(model) if model.ranks and model.vocab.is_wordpiece and types > 1 else None

    def embed(self, tokens: list[int], second_segment: int) -> Floats:
        rows = np.array(self._dequantize(self._tokens.data[tokens], self._tokens.tensor_type), np.float32)
        rows[second_segment:] += self._second_minus_first
        return rows
