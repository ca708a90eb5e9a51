"""Lists the ways to divide a model between GPUs and RAM, from the fastest to the one that takes least of the GPUs.

A token reads only a few of a layer's experts, but all of its attention weights and its KV cache. So the experts of a
mixture go to RAM first, a layer at a time, and whole layers follow only when no expert is left on a GPU.
"""

from collections.abc import Mapping
from dataclasses import replace

from corral.config.model import Settings
from corral.llama.devices import Device
from corral.llama.model import UnallocatedModel
from corral.llama.params import Placement


def gpu_sets(
    gpus: tuple[Device, ...], gpu_bytes: Mapping[str, int], settings: Settings
) -> list[tuple[Device, ...]]:
    """Return the sets of GPUs to try: all of them, and then without those that have the least memory.

    Each GPU in use needs a compute buffer of its own, so a nearly full one can hold all the others back.
    """
    if len(gpus) < 2 or settings.tensor_split or settings.override_tensor or settings.split_mode == "row":
        return [gpus]
    roomiest = sorted(gpus, key=lambda gpu: -gpu_bytes[gpu.id])
    return [tuple(gpu for gpu in gpus if gpu in roomiest[:count]) for count in range(len(gpus), 0, -1)]


def rank(placement: Placement) -> tuple[int, ...]:
    """Return a value that is greater for a faster placement."""
    return placement.gpu_layers, -len(placement.cpu_expert_layers), len(placement.gpus)


def candidates(
    model: UnallocatedModel, gpus: tuple[Device, ...], gpu_bytes: Mapping[str, int]
) -> list[Placement]:
    """Return the placements that the settings allow, given the memory that the model may take of each GPU."""
    if not gpus:
        return [Placement()]
    settings, most = model.settings, model.layers + 1  # The output layer counts as one.
    layer_counts = range(most, -1, -1) if settings.gpu_layers is None else [min(settings.gpu_layers, most)]
    shares = (
        settings.tensor_split if any(settings.tensor_split) else [max(gpu_bytes[gpu.id], 1) for gpu in gpus]
    )
    first = Placement(gpus, layer_counts[0], shares=(*shares, *[0] * len(gpus))[: len(gpus)])
    spilling = [
        replace(first, cpu_expert_layers=layers) for layers in _expert_spills(model, first.gpu_layers)
    ]
    fewer_layers = [
        replace(first, gpu_layers=count, cpu_expert_layers=_expert_spills(model, count)[-1])
        for count in layer_counts[1:]
    ]
    ladder = spilling + fewer_layers
    if ladder[-1].gpu_layers:
        return ladder
    # With no layer on it, a GPU still speeds up prefill, if it has room for the compute buffer.
    return [*(ladder if settings.op_offload else ladder[:-1]), Placement()]


def _expert_spills(model: UnallocatedModel, gpu_layers: int) -> list[tuple[int, ...]]:
    """List the sets of GPU layers whose experts may stay in RAM, from the smallest to the largest."""
    settings = model.settings
    layers = [layer for layer in model.expert_layers if model.layers + 1 - gpu_layers <= layer < model.layers]
    if settings.cpu_moe:
        return [tuple(layers)]
    if settings.n_cpu_moe is not None:
        return [tuple(layer for layer in layers if layer < settings.n_cpu_moe)]
    # They are spread evenly, so that each of several GPUs, which hold consecutive layers, sheds its part.
    return [
        tuple(layers[index * len(layers) // count] for index in range(count))
        for count in range(len(layers) + 1)
    ]


def for_draft(placement: Placement, model: UnallocatedModel, draft: UnallocatedModel) -> Placement:
    """Place a draft model, with the same share of its layers on the GPUs as the model that it drafts for."""
    gpu_layers = placement.gpu_layers * (draft.layers + 1) // (model.layers + 1)
    return replace(placement, gpu_layers=gpu_layers, cpu_expert_layers=())
