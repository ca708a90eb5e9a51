"""Fits a model, with all that is loaded beside it, into the RAM and the GPU memory that it may have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError
from corral.core.model_info import Estimate
from corral.core.types import KEPT_EMBEDDINGS_BYTES
from corral.engine.config import SchedulerConfig
from corral.engine.sizes import memory
from corral.engine.sizes.sizing import KVSizer, KVSizes
from corral.llama.devices import Device
from corral.llama.outline import UnallocatedModel
from corral.llama.shape import STEP_TOKENS, ContextSize

# A pooled text is computed in one step, whose memory grows with its length.
_LARGEST_DEFAULT_POOLED_CONTEXT, _SMALLEST_POOLED_CONTEXT = 8192, 512
_POOLED_SEQUENCES = 32
_STEPS = 256
# For the driver's own buffers, on each GPU.
_GPU_RESERVE_BYTES = 2**29


@dataclass(frozen=True)
class MemoryPlan:
    """One way to load a model."""

    estimate: Estimate
    gpu_layers: int
    limits: SchedulerConfig | None = None
    """If it generates."""
    draft_limits: SchedulerConfig | None = None
    ram_tier_bytes: int = 0
    pooled: ContextSize | None = None
    """If it embeds or reranks."""


class MemoryPlanner:
    def __init__(
        self,
        loading: LoadSpec,
        outline: UnallocatedModel,
        draft: UnallocatedModel | None,
        gpus: Sequence[Device],
        process_bytes: int,
    ) -> None:
        """`process_bytes` is what the worker holds already."""
        self._outline, self._draft, self._gpus = outline, draft, gpus
        self._settings = outline.settings
        self._sizer = None if outline.pools else KVSizer(outline)
        self._draft_sizer = KVSizer(draft, self._sizer.pools) if draft and self._sizer else None
        self._pooled = {shape: memory.pooling_memory_use(outline, shape) for shape in self._pooled_shapes()}
        self._least_pooled = next(reversed(self._pooled), None)
        self._fixed = Estimate(process=process_bytes) + _companions(loading)
        self._gpu_bytes = sum(max(gpu.free_bytes - _GPU_RESERVE_BYTES, 0) for gpu in gpus)
        self._gpu_layers = self._choose_gpu_layers()

    def _pooled_shapes(self) -> Iterator[ContextSize]:
        """Largest first."""
        outline, settings = self._outline, self._settings
        if not (outline.pools or settings.embeddings):
            return
        default = _LARGEST_DEFAULT_POOLED_CONTEXT if outline.pools else settings.batch_tokens or STEP_TOKENS
        # A window set for the chat models beside it must not stretch an encoder past its positions.
        context = min(outline.trained_context or 512, (outline.pools and settings.context) or default)
        while True:
            # libllama cuts a recurrent model's step in pieces if it has several texts, and pools only the last.
            sequences = 1 if outline.is_recurrent else min(_POOLED_SEQUENCES, context)
            yield ContextSize(context, sequences, context, context, threads=1, pools=True)
            context //= 4
            if settings.context or not outline.pools or context < _SMALLEST_POOLED_CONTEXT:
                return

    def _choose_gpu_layers(self) -> int:
        """As many as leave room for a useful pool: a layer on the GPU is worth more than a larger one."""
        most = self._outline.layers + 1 if self._gpus else 0  # The output counts as one.
        if self._settings.gpu_layers is not None or not most:
            return min(self._settings.gpu_layers or 0, most)
        sizes, pooled = self._sizer.wanted(0) if self._sizer else None, self._least_pooled
        fitting = (
            n for n in range(most, 0, -1) if self._fit(sizes, pooled, n).estimate.gpu <= self._gpu_bytes
        )
        return next(fitting, 0)

    def least(self) -> MemoryPlan:
        return self._fit(self._sizer.least if self._sizer else None, self._least_pooled, self._gpu_layers)

    def best(self, ceiling_bytes: int, budget_bytes: int) -> MemoryPlan:
        """The ceiling decides what is worth having, and the budget how much of that it gets; else the least."""
        fits = (
            fit
            for fit in self._shrinking(ceiling_bytes)
            if fit.estimate.total <= budget_bytes and fit.estimate.gpu <= self._gpu_bytes
        )
        return next(fits, None) or self.least()

    def _shrinking(self, ceiling_bytes: int) -> Iterator[MemoryPlan]:
        for pooled in self._pooled or [None]:
            if not self._sizer:
                yield self._fit(None, pooled, self._gpu_layers)
                continue
            wanted = self._sizer.wanted(max(ceiling_bytes - self.least().estimate.weights, 0))
            for step in range(_STEPS, 0, -1):
                sizes = self._sizer.least.towards(wanted, step / _STEPS)
                if self._gpus:  # The GPU may be what is short, and the RAM tier is not on it.
                    yield self._fit(
                        replace(sizes, ram_tier_bytes=wanted.ram_tier_bytes), pooled, self._gpu_layers
                    )
                yield self._fit(sizes, pooled, self._gpu_layers)

    def _fit(self, sizes: KVSizes | None, pooled: ContextSize | None, gpu_layers: int) -> MemoryPlan:
        share = gpu_layers / (self._outline.layers + 1)
        total = self._fixed + memory.weights(self._outline, share)
        demands = [self._pooled[pooled]] if pooled else []
        fit = MemoryPlan(total, gpu_layers, pooled=pooled)
        if sizes and self._sizer:
            demands.append(self._sizer.demand(sizes))
            total += self._sizer.prefixes(sizes)
            fit = replace(fit, limits=self._sizer.limits(sizes), ram_tier_bytes=sizes.ram_tier_bytes)
        if sizes and self._draft and self._draft_sizer:
            sizes = self._draft_sizer.following(sizes)
            demands.append(self._draft_sizer.demand(sizes))
            total += self._draft_sizer.prefixes(sizes) + memory.weights(self._draft, share)
            fit = replace(fit, draft_limits=self._draft_sizer.limits(sizes))
        for demand in demands:
            total += demand.placed(share, cache_on_gpu=not self._settings.low_vram)
        if any(gpu.uses_ram for gpu in self._gpus):
            total += Estimate(weights=total.gpu)
        return replace(fit, estimate=total)


def _companions(loading: LoadSpec) -> Estimate:
    """The adapters and the projector, by the sizes of their files."""
    estimate = Estimate(weights=sum(_size(path, "adapter") for path, _ in loading.settings.adapters))
    if loading.mmproj:
        size = _size(loading.mmproj, "projector")
        # mtmd tells the size of its buffer only to C++, so half the weights stands for it.
        estimate += Estimate(weights=size, compute=size // 2, prefixes=KEPT_EMBEDDINGS_BYTES)
    return estimate


def _size(path: Path, role: str) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise ModelError(f"The {role} {path} cannot be read: {error.strerror}.") from None
