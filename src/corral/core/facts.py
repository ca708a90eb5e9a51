"""What a worker declares about the model that it loaded."""

from typing import Literal

from msgspec import Struct

Kind = Literal["chat", "completion", "embedding", "rerank"]


class ModelFacts(Struct, frozen=True, tag=True, array_like=True):
    kind: Kind
    context: int
    kv_tokens: int
    threads: int
