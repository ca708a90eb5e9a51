"""Works out how much memory a model takes with given limits, in RAM and on its GPUs."""

from dataclasses import dataclass

from corral.core.model_info import Estimate
from corral.engine.config import SchedulerConfig
from corral.llama.log_parsing import Footprint
from corral.llama.outline import UnallocatedModel
from corral.llama.shape import ContextSize

# libllama rounds each pool up to this.
_PADDING_CELLS = 256
# Measured, for one token of the vocabulary: libllama's tables and ours, and llguidance's if the model generates.
_TOKEN_BYTES, _GRAMMAR_TOKEN_BYTES = 300, 550
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class MemoryUse:
    """What one context of a model takes, in bytes."""

    cache: float
    host_compute: float
    gpu_compute: float

    def placed(self, gpu_share: float, *, cache_on_gpu: bool) -> Estimate:
        """`gpu_share` is the share of the layers that lie on GPUs."""
        gpu_cache = self.cache * gpu_share * cache_on_gpu
        # Layers that stay on the CPU need a buffer like the GPU's.
        compute = self.host_compute + self.gpu_compute * (gpu_share < 1)
        gpu = gpu_cache + self.gpu_compute * (gpu_share > 0)
        return Estimate(cache=int(self.cache - gpu_cache), compute=int(compute), gpu=int(gpu))


class MemoryProbe:
    """A model's demand at any pool, from libllama's own layout of two."""

    def __init__(self, outline: UnallocatedModel, small: ContextSize, large: ContextSize) -> None:
        self._cells = small.cells, large.cells
        self.footprint = outline.footprint(large)
        self._small = self.footprint if small == large else outline.footprint(small)

    def demand(self, limits: SchedulerConfig) -> MemoryUse:
        least, most = self._cells
        along = (limits.cells - least) / max(most - least, 1)
        small, large = self._small, self.footprint
        return MemoryUse(
            _cache_bytes(large, limits.cells, limits.window_cells, limits.sequence_ids),
            small.compute + along * (large.compute - small.compute) + large.output * limits.step_outputs,
            small.gpu_compute + along * (large.gpu_compute - small.gpu_compute),
        )


def pooling_memory_use(outline: UnallocatedModel, shape: ContextSize) -> MemoryUse:
    footprint = outline.footprint(shape)
    cache = _cache_bytes(footprint, shape.cells, shape.cells, shape.sequences)
    # An encoder has no logits, though libllama's first buffer leaves room for them.
    output = footprint.output if outline.is_causal else outline.embedding_size * _FLOAT_BYTES
    return MemoryUse(cache, footprint.compute + output * shape.outputs, footprint.gpu_compute)


def weights(outline: UnallocatedModel, gpu_share: float) -> Estimate:
    vocab = outline.vocab_size * (_TOKEN_BYTES + _GRAMMAR_TOKEN_BYTES * (not outline.pools))
    on_gpu = int(outline.weights_bytes * gpu_share)
    return Estimate(weights=outline.weights_bytes - on_gpu, process=vocab, gpu=on_gpu)


def _cache_bytes(footprint: Footprint, cells: int, window_cells: int, sequences: int) -> float:
    cells, window_cells = (count + -count % _PADDING_CELLS for count in (cells, window_cells))
    return cells * footprint.cell + window_cells * footprint.window_cell + sequences * footprint.recurrent
