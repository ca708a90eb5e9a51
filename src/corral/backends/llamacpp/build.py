"""Builds the scheduler of a model that generates: its context, its cache tiers and its drafter."""

import logging
import os
import time
from dataclasses import replace
from pathlib import Path

from corral.backends.llamacpp import memory
from corral.backends.llamacpp.memory import MemoryPlan
from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError
from corral.core.files import persistent_stamp
from corral.engine.config import SchedulerConfig
from corral.engine.core import EngineCore
from corral.engine.kv_cache.disk import DiskCache
from corral.engine.kv_cache.offload import OffloadCache
from corral.engine.model_runner import ModelRunner
from corral.engine.sched.cost_model import StepCostModel
from corral.engine.spec_decode.draft_model import DraftModel
from corral.engine.spec_decode.proposer import Proposer
from corral.llama import library
from corral.llama.context import Context
from corral.llama.model import Model

log = logging.getLogger(__name__)

# Sizes of one family pad their vocabularies differently.
_PADDING_TOKENS = 256


def build_engine_core(
    model: Model, small: Model | None, loading: LoadSpec, fit: MemoryPlan
) -> tuple[EngineCore, list[Context]]:
    """`small` is the draft model."""
    assert fit.config
    runner, context = _runner(model, fit.config)
    contexts, disk = [context], _disk(model, loading)
    if disk or fit.ram_tier_bytes:
        runner.store = OffloadCache(runner.config, runner.costs, fit.ram_tier_bytes, disk)
    if not model.settings.drafts:
        return EngineCore(runner), contexts
    draft_model = None
    if small and fit.draft_limits:
        _check_same_vocabulary(model, small)
        draft_runner, context = _runner(small, fit.draft_limits)
        contexts.append(context)
        window = memory.choose_context(small, most=runner.config.cells)
        draft_model = DraftModel(draft_runner, window, small.vocab.size, model.vocab.size)
    proposer = Proposer(runner.config, runner.costs, draft_model, model.settings.n_draft)
    return EngineCore(runner, proposer), contexts


def _runner(model: Model, config: SchedulerConfig) -> tuple[ModelRunner, Context]:
    context = Context(model, memory.context_size_of(config, model.threads))
    if model.settings.context_shift:
        if config.checkpointed or not context.can_shift:
            log.warning("context_shift does nothing: the memory of %s cannot be shifted.", model.path.name)
        else:
            config = replace(config, context_shift=True)
    return ModelRunner(
        context, config, StepCostModel(_first_step_seconds(model, context), config.max_invariant_batch)
    ), context


def _first_step_seconds(model: Model, context: Context) -> float:
    """Also pages the weights in, which the first request would otherwise wait for."""
    for position in range(2):
        context.add(0, position, [model.vocab.bos or 0], outputs=1)
        started = time.perf_counter()
        context.decode()
        seconds = time.perf_counter() - started
    context.truncate_kv(0, 0)
    return seconds


def _disk(model: Model, loading: LoadSpec) -> DiskCache | None:
    settings = model.settings
    if not settings.cache_disk:
        return None
    folder = Path(settings.prompt_cache_path or loading.cache_folder)
    if settings.prompt_cache_path and os.path.isfile(folder):  # noqa: PTH113 (never raises)
        folder = folder.with_name(f"{folder.name}.corral")
        log.warning(
            "%s is another program's file, so the cache is kept in %s.", settings.prompt_cache_path, folder
        )
    identity = _identity(model, loading)
    return DiskCache(folder, settings.cache_disk, model.path, identity, read_only=settings.prompt_cache_ro)


def _identity(model: Model, loading: LoadSpec) -> str:
    """All that shapes a stored state; libllama checks little of it. A setting that does so must be added here."""
    settings = model.settings
    changes = {
        "adapters": [(persistent_stamp(adapter.path), adapter.scale) for adapter in model.adapters],
        "projector": loading.mmproj and persistent_stamp(loading.mmproj),
        "overrides": sorted(model.overrides.items()),
        "rope": model.rope,
        "cache types": settings.cache_types != ("f16", "f16") and settings.cache_types,
        # Without it, the values are stored transposed.
        "no flash attention": settings.flash_attention is False,
    }
    weights = [persistent_stamp(path) for path in loading.parts]
    return repr((weights, library.build(), *((name, value) for name, value in changes.items() if value)))


def _check_same_vocabulary(model: Model, small: Model) -> None:
    ours, theirs = model.vocab, small.vocab
    ordinary = set(range(min(ours.size, theirs.size))) - ours.controls - theirs.controls
    differing = sum(ours.name(token) != theirs.name(token) for token in ordinary)
    if differing + abs(ours.size - theirs.size) > _PADDING_TOKENS:
        raise cannot_draft(small.path, model.path)


def cannot_draft(small: Path, model: Path) -> ModelError:
    return ModelError(
        f"{small} cannot draft for {model}: it needs the same vocabulary. "
        "Choose a smaller language model of the same family."
    )
