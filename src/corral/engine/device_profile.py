"""What the engine assumes of the device that a model runs on. What can be timed is learned by `StepCostModel`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class DeviceProfile:
    """The sizes and thresholds that differ between kinds of device. One is chosen when a model is loaded."""

    token_budget: int
    """The token budget of a step, if memory allows and `batch_tokens` is not set."""
    slots: int
    """The number of slots, if memory allows and `parallel` asks for no more."""
    running_states: int
    """The same for a model with checkpoints, where each slot takes memory. Checkpoints on the device count too."""
    device_checkpoint_share: float
    """The share of the running states that hold checkpoints, and are not slots."""
    lone_last_token_from: int
    """The prefill length from which a prompt's last token gets a step of its own, or 0 for none.

    Most of ggml's matrix products round differently in a batch. After this many tokens one more step costs little.
    """
    batch_exponent: float
    """Until steps have been timed, one of n tokens is taken to cost n to this power times one of a single token."""
    unnoticed_latency_seconds: float
    """The inter-token latency to which a prefill may slow the decodes beside it at no cost."""
    min_pass_tokens: int
    """The fewest tokens that are worth another pass over the weights of a recurrent model."""
    min_checkpoint_gap: int
    """The fewest tokens that take longer to prefill than a checkpoint takes to be copied to RAM."""


CPU = DeviceProfile(
    token_budget=512,
    slots=64,
    running_states=16,
    device_checkpoint_share=0,
    lone_last_token_from=64,
    batch_exponent=0.75,
    unnoticed_latency_seconds=0.1,
    min_pass_tokens=4,
    min_checkpoint_gap=1,
)
"""A model with any of its weights in RAM, whose steps then take most of their time on the CPU."""

SMALL_GPU = DeviceProfile(
    token_budget=512,
    slots=64,
    running_states=85,
    device_checkpoint_share=0.25,
    lone_last_token_from=0,
    batch_exponent=0.4,
    unnoticed_latency_seconds=0.05,
    min_pass_tokens=16,
    min_checkpoint_gap=64,
)
"""A model that lies whole on GPUs."""

LARGE_GPU = replace(SMALL_GPU, token_budget=2048, slots=255, running_states=255, min_checkpoint_gap=128)
"""A model that lies whole on GPUs with `LARGE_GPU_BYTES` of their own, which are also the fast ones."""

LARGE_GPU_BYTES = 20 * 2**30
