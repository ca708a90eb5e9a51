"""What a worker process reports about a model that it has loaded, or could load."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

Kind = Literal["chat", "completion", "embedding", "rerank", "speech", "transcription"]


class Estimate(Struct, frozen=True):
    """The memory that a model's worker process uses once its caches are full, in bytes."""

    weights: int = 0
    """The RAM for the weights, including LoRA adapters, the multimodal projector and the draft model."""
    cache: int = 0
    """The RAM for the KV cache, including the state of sliding-window and recurrent layers."""
    compute: int = 0
    """The RAM for the buffers in which a step is computed."""
    prefixes: int = 0
    """The most RAM for offloaded prefixes, checkpoints and image embeddings, all of which start empty."""
    process: int = 0
    """The RAM for Python, the libraries and the vocabulary."""
    gpu: int = 0
    """The memory on GPUs. It is not part of `total`."""

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        """The RAM for all of these together, without `gpu`."""
        return self.weights + self.cache + self.compute + self.prefixes + self.process


class Forecast(Struct, frozen=True):
    """What loading a model would choose if no other model were in its way, which `estimate` returns."""

    context: int
    """The context length: the most tokens in a request's prompt and reply."""
    kv_tokens: int
    """The size of the KV cache that all requests would share, in tokens."""
    gpu_layers: int
    """The number of layers that would be offloaded to GPUs."""
    memory: Estimate
    """The memory that the model would use."""
    available_bytes: int
    """The RAM that the model could have. A model that needs more is paged or refused."""


class AdapterFacts(Struct, frozen=True):
    """A LoRA adapter that is loaded with a model."""

    path: str
    """The adapter's GGUF file."""
    scale: float
    """The scale at which the adapter applies, unless a request's `adapters` option says otherwise."""


class ModelFacts(Struct, frozen=True):
    """What a loaded model can do and which sizes were chosen for it, which `load` returns."""

    kind: Kind
    """What the model is for. A language model is `chat` if it has a chat template, and otherwise `completion`."""
    context: int
    """The context length: the most tokens in a request's prompt and reply."""
    kv_tokens: int
    """The size of the KV cache that all requests share, in tokens."""
    threads: int
    """The number of compute threads that the model was loaded with."""
    memory: Estimate = Estimate()
    """The estimate of the model's memory."""
    gpu_layers: int = 0
    """The number of layers that are offloaded to GPUs."""
    devices: tuple[str, ...] = ()
    """The names of the GPUs in use."""
    adapters: tuple[AdapterFacts, ...] = ()
    """The LoRA adapters, in the order in which the `adapters` option counts them."""
    sees: bool = False
    """Whether the model takes images, for which it needs a multimodal projector."""
    infills: bool = False
    """Whether the model has fill-in-the-middle tokens, which `complete` needs for a `suffix`."""
    bos: str = ""
    """The text of the beginning-of-sequence token. It is empty if the model has none."""
    eos: str = ""
    """The text of the end-of-sequence token. It is empty if the model has none."""
    chat_template: str = ""
    """The source of the Jinja chat template in use."""
    parallel: int = 1
    """The most replies that the model generates at once."""
