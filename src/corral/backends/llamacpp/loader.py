"""Loads a GGUF model: checks its settings, plans its memory, and then reads the weights.

A setting that does not suit the model or this machine is refused or reported, and never ignored in silence.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from corral.backends.base import Backend
from corral.backends.llamacpp import mtp
from corral.backends.llamacpp.backend import GeneratingBackend, PoolingBackend
from corral.backends.llamacpp.build import draft_model_error
from corral.backends.llamacpp.memory import Budget, MemoryPlan, MemoryPlanner
from corral.backends.llamacpp.placement import for_draft
from corral.config.load_spec import LoadSpec
from corral.config.model import PositionSettings, Settings
from corral.core.errors import ModelError, ModelTooLargeError
from corral.core.model_info import Estimate, Forecast, MemoryNeed
from corral.core.units import format_bytes
from corral.llama import devices, header, library, metadata_check
from corral.llama.devices import Device
from corral.llama.library import AllocationError
from corral.llama.model import Model, ModelBase, UnallocatedModel
from corral.llama.params import Placement, Progress

log = logging.getLogger(__name__)

# Weights up to this share of the memory are read instead of mapped. They can then lie on huge pages, which is
# faster, but they cannot be paged out or shared.
_READ_WEIGHTS_SHARE = 0.125
# After a GPU has refused an allocation, the next plan takes this share of what the last one did.
_RETRY_GPU_SHARE = 0.8

_GPU_SETTINGS = (
    "gpu_layers",
    "gpus",
    "main_gpu",
    "tensor_split",
    "split_mode",
    "low_vram",
    "override_tensor",
)
_EXPERT_SETTINGS = ("cpu_moe", "n_cpu_moe", "moe_cache_mib")
_ROPE_SETTINGS = tuple(PositionSettings.model_fields.keys() - {"auto_rope"})
_YARN_SETTINGS = ("yarn_beta_fast", "yarn_beta_slow")
_GENERATION_SETTINGS = (
    "n_draft",
    "draft_model",
    "batch_tokens",
    "prompt_cache_path",
    "context_shift",
    "parallel",
)


class Loader:
    """The llama.cpp backend's `registry.Loader`. No weights are read until `load`."""

    def __init__(self, spec: LoadSpec, ceiling_bytes: int, held_gpu_bytes: Mapping[str, int] = {}) -> None:
        self._spec, self._ceiling_bytes = spec, ceiling_bytes
        _check_settings(spec)
        settings = spec.settings
        if spec.kind == "rerank":
            settings = settings.model_copy(update={"reranking": True})
        self._gpus = devices.choose(settings)
        self._model = UnallocatedModel(spec.parts, settings)
        self._draft = None
        if spec.draft_model and not self._model.is_pooling:
            self._draft = UnallocatedModel([spec.draft_model], settings.for_draft_model())
            if self._draft.is_pooling:
                raise draft_model_error(self._draft.path, self._model.path)
        self._head, self._head_error = None, None
        try:
            self._head = mtp.open_head(spec, self._model)
        except ModelError as error:
            self._head_error = error
        process_bytes = psutil.Process().memory_info().rss
        self.planner = MemoryPlanner(
            spec, self._model, self._draft, self._head, self._gpus, ceiling_bytes, process_bytes
        )
        gpu_ceilings = self._gpu_budgets(held_gpu_bytes)
        self.least_bytes = self.planner.plan(Budget(0, gpu_ceilings)).estimate.total
        self.gpu_needs = self._gpu_needs(gpu_ceilings)
        plan = self.planner.plan(Budget(ceiling_bytes, gpu_ceilings))
        self.wanted = Forecast(
            context=plan.context_length,
            kv_tokens=plan.cells,
            gpu_layers=plan.placement.gpu_layers,
            memory=plan.estimate,
            available_bytes=ceiling_bytes,
            layers=self._model.layers + 1,
            cpu_expert_layers=len(plan.placement.cpu_expert_layers),
            gpu_memory=plan.gpu_memory,
            warnings=(
                *_unused_setting_warnings(self._model, self._gpus),
                *_context_length_warnings(self._model, plan),
                *_architecture_warnings(self._model),
            ),
            parallel=plan.config.max_running if plan.config else 0,
        )

    def _gpu_budgets(self, held_bytes: Mapping[str, int] = {}) -> dict[str, int]:
        """Return what the model may take of each GPU now, or once other models have given up their `held_bytes`."""
        reserve_bytes = self._model.settings.fit_target * 2**20
        gpus = (devices.describe(gpu.handle) for gpu in self._gpus)
        free = {gpu.id: min(gpu.free_bytes + held_bytes.get(gpu.id, 0), gpu.total_bytes) for gpu in gpus}
        return {gpu: max(free_bytes - reserve_bytes, 0) for gpu, free_bytes in free.items()}

    def _gpu_needs(self, ceilings: Mapping[str, int]) -> dict[str, MemoryNeed]:
        if not self._gpus:
            return {}
        least, wanted = (
            defaultdict(int, {gpu.id: gpu.total for gpu in plan.gpu_memory})
            for plan in self.planner.gpu_extremes(ceilings)
        )
        return {gpu: MemoryNeed(least[gpu], wanted[gpu], ceiling) for gpu, ceiling in ceilings.items()}

    def load(self, threads: int, budget_bytes: int, progress: Progress = lambda _: None) -> Backend[Any]:
        """Load by the best plan. While an allocation fails, go on without any MTP head, and then by smaller plans."""
        path, settings = self._model.path, self._model.settings
        budget = Budget(budget_bytes, self._gpu_budgets())
        plan = self.planner.plan(budget)
        self._check_ram(plan, budget_bytes)
        for line in self.wanted.warnings:
            log.warning("%s", line)
        if plan.estimate.total > self._ceiling_bytes:
            log.warning("%s", _paging_warning(path, plan.estimate, self._ceiling_bytes))
        library.echo_log(settings.debug)
        if settings.numa:
            library.spread_over_numa_nodes()
        if plan.has_mtp_head:
            try:
                return self._load_by(plan, threads, progress)
            except (AllocationError, ModelError) as error:
                mtp.report_left_out(path, f"The load failed with it: {error}")
                plan = self.planner.plan(budget, with_head=False)
        elif reason := self._head_error or plan.why_no_mtp_head:
            mtp.report_left_out(path, reason)
        while True:
            try:
                return self._load_by(plan, threads, progress)
            except AllocationError as error:
                failed, budget = plan, _shrunk(budget, plan, in_ram=error.in_ram)
                if (plan := self.planner.plan(budget, with_head=False)).estimate == failed.estimate:
                    raise _allocation_error(path, error, settings) from None
                self._check_ram(plan, budget_bytes)
                log.warning("%s", _retry_warning(path, error, plan))

    def _check_ram(self, plan: MemoryPlan, budget_bytes: int) -> None:
        """Refuse a plan that exceeds the RAM. A model that is left to paging anyway may page a little more."""
        is_paged = budget_bytes >= self.least_bytes > self._ceiling_bytes
        if plan.estimate.total > budget_bytes and not is_paged:
            raise _too_large_error(self._model.path, plan.estimate, budget_bytes, self._model.settings)

    def _load_by(self, plan: MemoryPlan, threads: int, progress: Progress) -> Backend[Any]:
        """Load the weights and allocate the contexts. If that fails, free them all again."""
        head = self._head if plan.has_mtp_head else None
        # A head in the model's own file is loaded as a part of the model.
        second = head.file if head and not head.is_built_in else self._draft
        weights_bytes = sum(one.weights_bytes for one in (self._model, second) if one)
        cache_bytes = plan.estimate.cache + sum(gpu.cache for gpu in plan.gpu_memory)
        combined = _CombinedProgress(progress, weights_bytes + cache_bytes)
        with ExitStack() as on_failure:

            def load_weights(unallocated: UnallocatedModel, placement: Placement) -> Model:
                mapped = unallocated.settings.mmap
                if mapped is None:
                    mapped = unallocated.weights_bytes > self._ceiling_bytes * _READ_WEIGHTS_SHARE
                model = Model(
                    unallocated.path,
                    unallocated.settings,
                    placement,
                    mapped=mapped,
                    threads=threads,
                    progress=combined.part(unallocated.weights_bytes),
                    mtp_layers=unallocated.mtp_layers,
                    load_mtp=head is not None and unallocated is head.file,
                )
                return on_failure.enter_context(closing(model))

            draft = load_weights(head.file, head.placement(plan.placement)) if head else None
            model = draft if draft and not second else load_weights(self._model, plan.placement)
            if self._draft:
                draft = load_weights(self._draft, for_draft(plan.placement, self._model, self._draft))
            backend: Backend[Any]
            if model.is_pooling:
                backend = PoolingBackend(model, self._spec, plan)
            else:
                backend = GeneratingBackend(model, draft, self._spec, plan)
            on_failure.pop_all()
        progress(1.0)
        return backend


def _shrunk(budget: Budget, failed: MemoryPlan, *, in_ram: bool) -> Budget:
    """Return a budget well below what a plan failed to allocate."""
    if in_ram or not failed.gpu_memory:
        memory = failed.estimate
        # The room for prefixes goes first, and was not yet allocated.
        return replace(
            budget, ram_bytes=memory.total - memory.prefixes - (memory.cache + memory.compute) // 2
        )
    smaller = {gpu.id: int(gpu.total * _RETRY_GPU_SHARE) for gpu in failed.gpu_memory}
    return replace(budget, gpu_bytes={**budget.gpu_bytes, **smaller})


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


def _unused_setting_warnings(model: UnallocatedModel, gpus: Sequence[Device]) -> Iterator[str]:
    """Yield a warning for each setting that has no effect on this model or this machine."""
    settings, name = model.settings, model.path.name
    yield from settings.unused()
    if not gpus:
        no_gpu = "no GPU is in use; `corral doctor` lists the devices"
        yield from _unused(settings, _GPU_SETTINGS + _EXPERT_SETTINGS, no_gpu)
    elif not model.expert_layers:
        yield from _unused(settings, _EXPERT_SETTINGS, f"{name} has no experts")
    if len(gpus) > 1 and devices.split_mode(settings, gpus) == "layer":
        yield from _unused(settings, ["main_gpu"], "the model is split by layers; set split_mode to none")
        if settings.split_mode == "row":
            yield f"split_mode is layer and not row, which {gpus[0].kind} does not offer. tensor is the nearest."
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


def _context_length_warnings(model: ModelBase, plan: MemoryPlan) -> Iterator[str]:
    """Yield a warning if the context length exceeds the model's own, and no RoPE setting makes up for it."""
    context, native = min(model.settings.context or 0, plan.context_length), model.native_context
    if model.has_rope and 0 < native < context and "rope_freq_base" not in model.rope:
        yield (
            f"The context of {context} is longer than the {native} tokens that {model.path.name} is fit for, and its "
            "replies may turn to nonsense beyond those. Lower it, or set rope_freq_scale or auto_rope."
        )


def _architecture_warnings(model: ModelBase) -> Iterator[str]:
    """Yield a warning if llama.cpp rules out some reuse or batching for this architecture."""
    if model.needs_single_sequence:
        yield (
            f"{model.path.name} runs one request at a time and keeps only the last prompt, since llama.cpp's sparse "
            f"attention for {model.architecture} is wrong in a shared KV cache."
        )
    elif not model.can_batch:
        yield (
            f"{model.path.name} runs one request at a time, since llama.cpp computes {model.architecture} wrongly in "
            "a batch of several."
        )
    elif not model.can_offload:
        yield (
            f"The prefixes of {model.path.name} are not offloaded to RAM or disk, since llama.cpp cannot save those of "
            f"{model.architecture} in blocks."
        )


def _retry_warning(path: Path, error: AllocationError, plan: MemoryPlan) -> str:
    placement = plan.placement
    layers = f", {placement.gpu_layers} layers on the GPU" if placement.gpus else ""
    experts = f", and the experts of {count} in RAM" if (count := len(placement.cpu_expert_layers)) else ""
    return (
        f"{path.name} could not have the memory that seemed free ({error}). "
        f"Trying again with a KV cache of {plan.cells} tokens{layers}{experts}."
    )


def _allocation_error(path: Path, error: AllocationError, settings: Settings) -> ModelError:
    """Make the error for a failed allocation that no smaller plan can avoid, with the settings that forbid one."""
    names = ("context", "kv_tokens", *(() if error.in_ram else ("gpu_layers", "n_cpu_moe", "tensor_split")))
    fixed = [name for name in names if getattr(settings, name) not in (None, ())]
    leave_out = f", leave out {' or '.join(fixed)}," if fixed else ""
    return ModelTooLargeError(
        f"{path} does not fit in {'RAM' if error.in_ram else 'the GPU'} ({error}). "
        f"Free some memory{leave_out} or choose a smaller model or quantisation."
    )


def _too_large_error(path: Path, estimate: Estimate, budget_bytes: int, settings: Settings) -> ModelError:
    """Make the error for a model whose least plan exceeds the budget, with the remedies that could help."""
    rest = estimate.total - estimate.weights - estimate.cache
    remedies = ["free some memory or raise --memory", "choose a smaller model or quantisation"]
    if settings.cache_ram:
        remedies.insert(0, "lower cache_ram")
    if estimate.weights + estimate.process < budget_bytes:  # The compute buffer shrinks with the KV cache.
        remedies.insert(0, f"lower {'kv_tokens' if settings.kv_tokens else 'the context'}")
    return ModelTooLargeError(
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
