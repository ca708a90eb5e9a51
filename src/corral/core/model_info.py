"""What a worker declares about the model that it loaded."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

Kind = Literal["chat", "completion", "embedding", "rerank", "speech", "transcription"]


class Estimate(Struct, frozen=True):
    """The RAM of a worker once its caches are full, in bytes."""

    weights: int = 0
    """With the adapters, the projector and the draft model."""
    cache: int = 0
    """The pool, and the state of window and recurrent layers."""
    compute: int = 0
    prefixes: int = 0
    """The limit of the RAM tier and of checkpoints, which start empty."""
    process: int = 0
    """Python, the libraries and the vocabulary."""
    gpu: int = 0
    """What lies on GPUs instead. It is no part of the total."""

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute + self.prefixes + self.process


class Forecast(Struct, frozen=True):
    """What a load would choose, if no other model were in its way."""

    context: int
    kv_tokens: int
    gpu_layers: int
    memory: Estimate
    available_bytes: int
    """The RAM that the model could have. A larger `memory` is paged or refused."""


class AdapterFacts(Struct, frozen=True):
    path: str
    scale: float


class ModelFacts(Struct, frozen=True):
    kind: Kind
    context: int
    kv_tokens: int
    threads: int
    memory: Estimate = Estimate()
    gpu_layers: int = 0
    devices: tuple[str, ...] = ()
    """The GPUs in use."""
    adapters: tuple[AdapterFacts, ...] = ()
    sees: bool = False
    """It has a projector, and so takes images."""
    infills: bool = False
    """It has the tokens to fill in the middle of a text."""
    bos: str = ""
    eos: str = ""
    """As text spells these two tokens."""
    chat_template: str = ""
    parallel: int = 1
    """The most replies that it makes at once."""
