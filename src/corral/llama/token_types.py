"""Input embeddings for a BERT reranker's pairs of query and document.

libllama gives every token the token type 0, but the second segment of a pair must have type 1.
"""

import numpy as np

from corral.core.errors import ModelError
from corral.core.types import Floats
from corral.llama.model import Model


class SegmentEmbeddings:
    """Looks up token embeddings in the GGUF file, so that the second segment's type can be added to them."""

    def __init__(self, model: Model) -> None:
        import gguf  # It is slow to import, and only rerankers need it.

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
        """Return an instance for a WordPiece reranker that has token types, and None for any other model."""
        types = int(model.metadata("tokenizer.ggml.token_type_count") or 0)
        return cls(model) if model.is_reranker and model.vocab.is_wordpiece and types > 1 else None

    def embed(self, tokens: list[int], second_segment: int) -> Floats:
        """Return the input embeddings of a pair whose second segment begins at index `second_segment`.

        libllama adds type 0's embedding to every row, so the second segment gets the difference between the types.
        """
        rows = np.array(self._dequantize(self._tokens.data[tokens], self._tokens.tensor_type), np.float32)
        rows[second_segment:] += self._second_minus_first
        return rows
