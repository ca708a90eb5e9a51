"""Loads a model in two steps, so that room can be made for it between the estimate and the load."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from corral.backends.base import Backend
from corral.backends.llamacpp.backend import GeneratingBackend, PoolingBackend
from corral.backends.llamacpp.build import cannot_draft
from corral.backends.llamacpp.memory import MemoryPlan, MemoryPlanner, choose_context
from corral.config.load_spec import LoadSpec
from corral.config.model import PositionSettings, Settings
from corral.core.errors import ModelError
from corral.core.model_info import Estimate, Forecast
from corral.core.units import format_bytes
from corral.llama import devices, header, library, metadata_check
from corral.llama.devices import Device
from corral.llama.model import Model, ModelBase, UnallocatedModel
from corral.llama.params import Placement, Progress

# MERGED: Settings that do not suit a model or this machine: each is refused or reported, and none is ignored.


_FOR_GPUS = ("gpu_layers", "gpus", "main_gpu", "tensor_split", "split_mode", "low_vram")
_FOR_YARN = ("yarn_beta_fast", "yarn_beta_slow")
_FOR_GENERATING = ("n_draft", "draft_model", "batch_tokens", "prompt_cache_path", "context_shift")


def refuse_what_cannot_work(loading: LoadSpec) -> None:
    path, settings = loading.parts[0], loading.settings
    if settings.reranking and not any(header.read(part).has_classifier for part in loading.parts):
        raise ModelError(f"{path} has no classifier, so it cannot rerank. Leave out reranking.")
    if settings.changes_metadata:
        metadata_check.check(path, settings)


def without_effect(model: ModelBase, gpus: Sequence[Device]) -> Iterator[str]:
    settings, name = model.settings, model.path.name
    yield from settings.unused()
    if not gpus:
        yield from _idle(settings, _FOR_GPUS, "no GPU is in use; `corral doctor` lists the devices")
    elif len(gpus) > 1 and settings.split_mode != "row":
        yield from _idle(settings, ["main_gpu"], "the model is split by layers; set split_mode to none")
    if not model.has_rope:
        yield from _idle(
            settings, [*PositionSettings.model_fields.keys() - {"auto_rope"}], f"{name} has no RoPE"
        )
    elif (settings.rope_scaling or model.own_rope("scaling.type")) != "yarn" and not settings.yarn_ext_factor:
        yield from _idle(settings, _FOR_YARN, "rope_scaling is not yarn")
    if model.pools:
        yield from _idle(settings, _FOR_GENERATING, f"{name} does not generate text")
    elif not settings.embeddings:
        yield from _idle(settings, ["pooling"], "embeddings is off")
    if not settings.lora:
        yield from _idle(settings, ["lora_scale"], "no lora is set")


def beyond_training(model: ModelBase) -> Iterator[str]:
    context, own = model.settings.context or 0, model.own_context
    if model.has_rope and 0 < own < context and "rope_freq_base" not in model.rope:
        yield (
            f"The context of {context} is longer than the {own} tokens that {model.path.name} is fit for, and its "
            "replies may turn to nonsense beyond those. Lower it, or set rope_freq_scale or auto_rope."
        )


def _idle(settings: Settings, names: Sequence[str], reason: str) -> Iterator[str]:
    if given := sorted(name for name in names if getattr(settings, name)):
        yield f"{', '.join(given)} {'does' if len(given) == 1 else 'do'} nothing here: {reason}."


log = logging.getLogger(__name__)

# Weights that are read can lie on huge pages, which is faster, but cannot be paged out or shared.
_READ_WEIGHTS_SHARE = 0.125


class Loader:
    def __init__(self, loading: LoadSpec, ceiling_bytes: int) -> None:
        """Reads no weights. The ceiling is the RAM that the model could have if no other were loaded."""
        self._loading, self._ceiling_bytes = loading, ceiling_bytes
        refuse_what_cannot_work(loading)
        settings = loading.settings
        if loading.kind == "rerank":
            settings = settings.model_copy(update={"reranking": True})
        self._gpus = devices.choose(settings, devices.found())
        self._outline = UnallocatedModel(loading.parts[0], settings, self._gpus)
        self._draft = None
        if loading.draft_model and not self._outline.pools:
            self._draft = UnallocatedModel(loading.draft_model, settings.for_draft_model(), self._gpus)
            if self._draft.pools:
                raise cannot_draft(self._draft.path, self._outline.path)
        held = psutil.Process().memory_info().rss
        self._fitter = MemoryPlanner(loading, self._outline, self._draft, self._gpus, held)
        self.least_bytes = self._fitter.least().estimate.total
        """For the whole process, with the settings as given and the smallest of all that is left to choose."""
        self.wanted = self._forecast(self.fit(ceiling_bytes))

    def fit(self, budget_bytes: int) -> MemoryPlan:
        return self._fitter.best(self._ceiling_bytes, budget_bytes)

    def load(self, threads: int, budget_bytes: int, progress: Progress = lambda _: None) -> Backend[Any]:
        fit, settings = self.fit(budget_bytes), self._outline.settings
        if fit.estimate.total > budget_bytes:
            raise _too_large(self._outline.path, fit.estimate, budget_bytes, settings)
        for line in (
            *without_effect(self._outline, self._gpus),
            *beyond_training(self._outline),
        ):
            log.warning("%s", line)
        if fit.estimate.total > self._ceiling_bytes:
            log.warning("%s", _paged(self._outline.path, fit.estimate, self._ceiling_bytes))
        library.echo(settings.debug)
        if settings.numa:
            library.spread_over_numa_nodes()
        meter = _Meter(progress, fit.estimate.weights + fit.estimate.cache + fit.estimate.gpu)
        model = self._open(self._outline, fit, threads, meter)
        backend: Backend[Any]
        if model.pools:
            backend = PoolingBackend(model, self._loading, fit)
        else:
            small = self._open(self._draft, fit, threads, meter) if self._draft else None
            backend = GeneratingBackend(model, small, self._loading, fit)
        progress(1.0)
        return backend

    def _forecast(self, fit: MemoryPlan) -> Forecast:
        if fit.config:
            cells, context = fit.config.cells, choose_context(self._outline, most=fit.config.cells)
        else:
            assert fit.pooled
            cells = context = fit.pooled.cells
        return Forecast(context, cells, fit.gpu_layers, fit.estimate, self._ceiling_bytes)

    def _open(self, outline: UnallocatedModel, fit: MemoryPlan, threads: int, meter: "_Meter") -> Model:
        mapped = outline.settings.mmap
        if mapped is None:
            mapped = outline.weights_bytes > self._ceiling_bytes * _READ_WEIGHTS_SHARE
        # A draft model has the same share of its layers there.
        gpu_layers = fit.gpu_layers * (outline.layers + 1) // (self._outline.layers + 1)
        placement = Placement(mapped, self._gpus if gpu_layers else (), gpu_layers, threads)
        return Model(outline.path, outline.settings, placement, meter.part(outline.weights_bytes))


class _Meter:
    """Joins the progress of several files into one, and passes on each whole percent of it."""

    def __init__(self, progress: Progress, total_bytes: int) -> None:
        self._progress, self._total_bytes = progress, total_bytes
        self._done_bytes, self._percent = 0, -1

    def part(self, part_bytes: int) -> Progress:
        start = self._done_bytes
        self._done_bytes += part_bytes
        return lambda share: self._reach(start + share * part_bytes)

    def _reach(self, done_bytes: float) -> None:
        if (percent := min(int(100 * done_bytes / self._total_bytes), 99)) > self._percent:
            self._percent = percent
            self._progress(percent / 100)


def _too_large(path: Path, least: Estimate, budget_bytes: int, settings: Settings) -> ModelError:
    rest = least.total - least.weights - least.cache
    remedies = ["free some memory or raise --memory", "choose a smaller model or quantisation"]
    if settings.cache_ram:
        remedies.insert(0, "lower cache_ram")
    if least.weights + least.process < budget_bytes:  # The compute buffer shrinks with the pool.
        remedies.insert(0, f"lower {'kv_tokens' if settings.kv_tokens else 'the context'}")
    return ModelError(
        f"{path} needs {format_bytes(least.total)} of memory ({format_bytes(least.weights)} of weights, {format_bytes(least.cache)} of "
        f"cache and {format_bytes(rest)} to run), but only {format_bytes(budget_bytes)} is available. "
        f"To load it, {', '.join(remedies[:-1])}, or {remedies[-1]}."
    )


def _paged(path: Path, least: Estimate, free_bytes: int) -> str:
    return (
        f"{path} needs {format_bytes(least.total)} of memory, but only {format_bytes(free_bytes)} is free, so the system will page "
        "it, which is slow. Free some memory, lower the context, or choose a smaller model or quantisation."
    )
