"""What a worker process reports about a model that it has loaded, or could load."""

from typing import Literal

from msgspec import Struct

from corral.core.units import format_bytes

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
    """The most RAM for offloaded prefixes, checkpoints, n-grams and image embeddings, all of which start empty."""
    process: int = 0
    """The RAM for Python, the libraries and the vocabulary."""
    gpu: int = 0
    """The memory on GPUs. It is not part of `total`, unless a GPU shares the RAM and so counts in the parts above."""

    @property
    def total(self) -> int:
        """The RAM for all of these together, without `gpu`."""
        return self.weights + self.cache + self.compute + self.prefixes + self.process


class GpuMemory(Struct, frozen=True):
    """The memory that a model uses on one GPU, in bytes."""

    id: str
    """llama.cpp's name for the device, such as CUDA0."""
    name: str
    """The name of the card."""
    weights: int
    """The memory for weights, including LoRA adapters, the multimodal projector and the draft model."""
    cache: int
    """The memory for the KV cache, including the state of sliding-window and recurrent layers."""
    compute: int
    """The memory for the buffers in which a step is computed."""

    @property
    def total(self) -> int:
        """The memory for all of these together."""
        return self.weights + self.cache + self.compute


class MemoryNeed(Struct, frozen=True):
    """A worker's estimate of how much of the RAM, or of one GPU's memory, its model needs and would like to have."""

    least_bytes: int
    wanted_bytes: int
    ceiling_bytes: int
    """The memory that all models together may take."""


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
    layers: int = 0
    """The number of the model's layers, counted as `gpu_layers` is. It is 0 unless llama.cpp runs the model."""
    cpu_expert_layers: int = 0
    """The number of the GPUs' layers whose experts would stay in RAM."""
    gpu_memory: tuple[GpuMemory, ...] = ()
    """The memory that the model would use on each GPU."""
    warnings: tuple[str, ...] = ()
    """What is already known to be lowered or to have no effect. The load itself may find more."""
    parallel: int = 0
    """The most replies that the model would generate at once. It is 0 unless llama.cpp generates them."""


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
    layers: int = 0
    """The number of the model's layers, counted as `gpu_layers` is. It is 0 unless llama.cpp runs the model."""
    cpu_expert_layers: int = 0
    """The number of the GPUs' layers whose experts are in RAM."""
    gpu_memory: tuple[GpuMemory, ...] = ()
    """The estimate of the model's memory on each GPU."""
    warnings: tuple[str, ...] = ()
    """The load's warnings, such as of a setting that was lowered or has no effect."""


def describe_layers(model: ModelFacts | Forecast) -> str:
    """Say which of a model's layers lie on GPUs."""
    if not model.gpu_memory:
        return "all on the CPU"
    gpus = " and ".join(gpu.id for gpu in model.gpu_memory)
    experts = f", with the experts of {model.cpu_expert_layers} in RAM" if model.cpu_expert_layers else ""
    return f"{model.gpu_layers} of {model.layers} layers on {gpus}{experts}"


def describe_memory(memory: Estimate | GpuMemory) -> str:
    """Say how much of one device's memory a model takes, and for what."""
    later = memory.prefixes if isinstance(memory, Estimate) else 0
    parts = {"of weights": memory.weights, "of KV cache": memory.cache}
    parts["to run"] = memory.total - later - sum(parts.values())
    listed = ", ".join(f"{format_bytes(size)} {part}" for part, size in parts.items() if size)
    prefixes = f", and up to {format_bytes(later)} for cached prefixes" if later else ""
    return f"{format_bytes(memory.total - later)} ({listed}){prefixes}"
