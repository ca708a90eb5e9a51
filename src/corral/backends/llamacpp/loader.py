"""Loads a model in two steps, so that room can be made for it between the estimate and the load."""

import logging
from pathlib import Path
from typing import Any

import psutil

from corral.backends.base import Backend
from corral.backends.llamacpp import checks
from corral.backends.llamacpp.backend import GeneratingBackend, PoolingBackend
from corral.backends.llamacpp.build import cannot_draft
from corral.backends.llamacpp.memory import MemoryPlan, MemoryPlanner
from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError
from corral.core.model_info import Estimate, Forecast
from corral.core.settings import Settings
from corral.core.sizes import format_bytes
from corral.engine.sizes.sizing import choose_context
from corral.llama import devices, library
from corral.llama.model import Model
from corral.llama.outline import UnallocatedModel
from corral.llama.params import Placement, Progress

log = logging.getLogger(__name__)

# Weights that are read can lie on huge pages, which is faster, but cannot be paged out or shared.
_READ_WEIGHTS_SHARE = 0.125


class Loader:
    def __init__(self, loading: LoadSpec, ceiling_bytes: int) -> None:
        """Reads no weights. The ceiling is the RAM that the model could have if no other were loaded."""
        self._loading, self._ceiling_bytes = loading, ceiling_bytes
        checks.refuse_what_cannot_work(loading)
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
            *checks.without_effect(self._outline, self._gpus),
            *checks.beyond_training(self._outline),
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
        if fit.limits:
            cells, context = fit.limits.cells, choose_context(self._outline, most=fit.limits.cells)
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
