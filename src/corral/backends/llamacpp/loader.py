"""Loads a GGUF model: checks its settings, plans its memory, and then reads the weights.

A setting that does not suit the model or this machine is refused or reported, and never ignored in silence.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from corral.backends.base import Backend
from corral.backends.llamacpp.backend import GeneratingBackend, PoolingBackend
from corral.backends.llamacpp.build import draft_model_error
from corral.backends.llamacpp.memory import MemoryPlan, MemoryPlanner
from corral.config.load_spec import LoadSpec
from corral.config.model import PositionSettings, Settings
from corral.core.errors import ModelError
from corral.core.model_info import Estimate, Forecast
from corral.core.units import format_bytes
from corral.llama import devices, header, library, metadata_check
from corral.llama.devices import Device
from corral.llama.model import Model, ModelBase, UnallocatedModel
from corral.llama.params import Placement, Progress

log = logging.getLogger(__name__)

# Weights up to this share of the memory are read instead of mapped. They can then lie on huge pages, which is
# faster, but they cannot be paged out or shared.
_READ_WEIGHTS_SHARE = 0.125

_GPU_SETTINGS = ("gpu_layers", "gpus", "main_gpu", "tensor_split", "split_mode", "low_vram")
_ROPE_SETTINGS = tuple(PositionSettings.model_fields.keys() - {"auto_rope"})
_YARN_SETTINGS = ("yarn_beta_fast", "yarn_beta_slow")
_GENERATION_SETTINGS = ("n_draft", "draft_model", "batch_tokens", "prompt_cache_path", "context_shift")


class Loader:
    """The llama.cpp backend's `registry.Loader`. No weights are read until `load`."""

    def __init__(self, spec: LoadSpec, ceiling_bytes: int) -> None:
        self._spec, self._ceiling_bytes = spec, ceiling_bytes
        _check_settings(spec)
        settings = spec.settings
        if spec.kind == "rerank":
            settings = settings.model_copy(update={"reranking": True})
        self._gpus = devices.choose(settings, devices.find_all())
        self._model = UnallocatedModel(spec.parts[0], settings, self._gpus)
        self._draft = None
        if spec.draft_model and not self._model.is_pooling:
            self._draft = UnallocatedModel(spec.draft_model, settings.for_draft_model(), self._gpus)
            if self._draft.is_pooling:
                raise draft_model_error(self._draft.path, self._model.path)
        process_bytes = psutil.Process().memory_info().rss
        self._planner = MemoryPlanner(spec, self._model, self._draft, self._gpus, process_bytes)
        self.least_bytes = self._planner.least().estimate.total
        plan = self.plan(ceiling_bytes)
        self.wanted = Forecast(
            context=plan.context_length,
            kv_tokens=plan.cells,
            gpu_layers=plan.gpu_layers,
            memory=plan.estimate,
            available_bytes=ceiling_bytes,
        )

    def plan(self, budget_bytes: int) -> MemoryPlan:
        """Return the best memory plan within the budget, or the least one if none fits."""
        return self._planner.best(self._ceiling_bytes, budget_bytes)

    def load(self, threads: int, budget_bytes: int, progress: Progress = lambda _: None) -> Backend[Any]:
        plan, settings = self.plan(budget_bytes), self._model.settings
        if plan.estimate.total > budget_bytes:
            raise _too_large_error(self._model.path, plan.estimate, budget_bytes, settings)
        for line in (
            *_unused_setting_warnings(self._model, self._gpus),
            *_context_length_warnings(self._model),
        ):
            log.warning("%s", line)
        if plan.estimate.total > self._ceiling_bytes:
            log.warning("%s", _paging_warning(self._model.path, plan.estimate, self._ceiling_bytes))
        library.echo_log(settings.debug)
        if settings.numa:
            library.spread_over_numa_nodes()
        combined = _CombinedProgress(
            progress, plan.estimate.weights + plan.estimate.cache + plan.estimate.gpu
        )
        model = self._load_weights(self._model, plan, threads, combined)
        backend: Backend[Any]
        if model.is_pooling:
            backend = PoolingBackend(model, self._spec, plan)
        else:
            draft = self._load_weights(self._draft, plan, threads, combined) if self._draft else None
            backend = GeneratingBackend(model, draft, self._spec, plan)
        progress(1.0)
        return backend

    def _load_weights(
        self, unallocated: UnallocatedModel, plan: MemoryPlan, threads: int, combined: "_CombinedProgress"
    ) -> Model:
        mapped = unallocated.settings.mmap
        if mapped is None:
            mapped = unallocated.weights_bytes > self._ceiling_bytes * _READ_WEIGHTS_SHARE
        # A draft model has the same share of its layers on the GPU.
        gpu_layers = plan.gpu_layers * (unallocated.layers + 1) // (self._model.layers + 1)
        placement = Placement(mapped, self._gpus if gpu_layers else (), gpu_layers, threads)
        return Model(
            unallocated.path, unallocated.settings, placement, combined.part(unallocated.weights_bytes)
        )


class _CombinedProgress:
    """Joins the progress of several files into one figure, and reports each whole percent of it up to 99."""

    def __init__(self, progress: Progress, total_bytes: int) -> None:
        self._progress, self._total_bytes = progress, total_bytes
        self._done_bytes, self._percent = 0, -1

    def part(self, part_bytes: int) -> Progress:
        """Return the progress callback for the next file."""
        start = self._done_bytes
        self._done_bytes += part_bytes
        return lambda share: self._reach(start + share * part_bytes)

    def _reach(self, done_bytes: float) -> None:
        if (percent := min(int(100 * done_bytes / self._total_bytes), 99)) > self._percent:
            self._percent = percent
            self._progress(percent / 100)


def _check_settings(spec: LoadSpec) -> None:
    """Refuse the settings that would make libllama abort or give wrong results."""
    path, settings = spec.parts[0], spec.settings
    if settings.reranking and not any(header.read(part).has_classifier for part in spec.parts):
        raise ModelError(f"{path} has no classifier, so it cannot rerank. Leave out reranking.")
    if settings.changes_metadata:
        metadata_check.check(path, settings)


def _unused_setting_warnings(model: ModelBase, gpus: Sequence[Device]) -> Iterator[str]:
    """Yield a warning for each setting that has no effect on this model or this machine."""
    settings, name = model.settings, model.path.name
    yield from settings.unused()
    if not gpus:
        yield from _unused(settings, _GPU_SETTINGS, "no GPU is in use; `corral doctor` lists the devices")
    elif len(gpus) > 1 and settings.split_mode != "row":
        yield from _unused(settings, ["main_gpu"], "the model is split by layers; set split_mode to none")
    rope_scaling = settings.rope_scaling or model.rope_metadata("scaling.type")
    if not model.has_rope:
        yield from _unused(settings, _ROPE_SETTINGS, f"{name} has no RoPE")
    elif rope_scaling != "yarn" and not settings.yarn_ext_factor:
        yield from _unused(settings, _YARN_SETTINGS, "rope_scaling is not yarn")
    if model.is_pooling:
        yield from _unused(settings, _GENERATION_SETTINGS, f"{name} does not generate text")
    elif not settings.embeddings:
        yield from _unused(settings, ["pooling"], "embeddings is off")
    if not settings.lora:
        yield from _unused(settings, ["lora_scale"], "no lora is set")


def _unused(settings: Settings, names: Sequence[str], reason: str) -> Iterator[str]:
    """Yield one warning that names those of the settings that are set, if any is."""
    if given := sorted(name for name in names if getattr(settings, name)):
        yield f"{', '.join(given)} {'does' if len(given) == 1 else 'do'} nothing here: {reason}."


def _context_length_warnings(model: ModelBase) -> Iterator[str]:
    """Yield a warning if the context length exceeds the model's own, and no RoPE setting makes up for it."""
    context, native = model.settings.context or 0, model.native_context
    if model.has_rope and 0 < native < context and "rope_freq_base" not in model.rope:
        yield (
            f"The context of {context} is longer than the {native} tokens that {model.path.name} is fit for, and its "
            "replies may turn to nonsense beyond those. Lower it, or set rope_freq_scale or auto_rope."
        )


def _too_large_error(path: Path, estimate: Estimate, budget_bytes: int, settings: Settings) -> ModelError:
    """Make the error for a model whose least plan exceeds the budget, with the remedies that could help."""
    rest = estimate.total - estimate.weights - estimate.cache
    remedies = ["free some memory or raise --memory", "choose a smaller model or quantisation"]
    if settings.cache_ram:
        remedies.insert(0, "lower cache_ram")
    if estimate.weights + estimate.process < budget_bytes:  # The compute buffer shrinks with the KV cache.
        remedies.insert(0, f"lower {'kv_tokens' if settings.kv_tokens else 'the context'}")
    return ModelError(
        f"{path} needs {format_bytes(estimate.total)} of memory ({format_bytes(estimate.weights)} of weights, "
        f"{format_bytes(estimate.cache)} of cache and {format_bytes(rest)} to run), "
        f"but only {format_bytes(budget_bytes)} is available. "
        f"To load it, {', '.join(remedies[:-1])}, or {remedies[-1]}."
    )


def _paging_warning(path: Path, estimate: Estimate, free_bytes: int) -> str:
    return (
        f"{path} needs {format_bytes(estimate.total)} of memory, but only {format_bytes(free_bytes)} is free, "
        "so the system will page it, which is slow. "
        "Free some memory, lower the context, or choose a smaller model or quantisation."
    )
