"""Builds the `EngineCore` of a GGUF model that generates: its context, KV offloading and speculative decoding."""

import logging
import os
import time
from dataclasses import replace
from pathlib import Path

from corral.backends.llamacpp import mtp
from corral.backends.llamacpp.kv_sizes import choose_context_length, context_size_of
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
from corral.engine.spec_decode.mtp import MTPDrafter
from corral.engine.spec_decode.proposer import Proposer
from corral.llama import library, native
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.mtp_context import MTPContext

log = logging.getLogger(__name__)

# A draft model's vocabulary may differ by this much, since the sizes of one family pad theirs differently.
_VOCAB_TOLERANCE_TOKENS = 256


def build_engine_core(
    model: Model, draft: Model | None, spec: LoadSpec, plan: MemoryPlan
) -> tuple[EngineCore, list[Context]]:
    """Return the engine core, and the libllama contexts that it uses: the model's, then any draft model's.

    If the plan has an MTP head, `draft` is the model that holds it, which may be `model` itself.
    """
    assert plan.config
    runner, context = _build_runner(model, plan.config, head=draft if plan.has_mtp_head else None)
    contexts, disk = [context], _open_disk_cache(model, spec, plan)
    if disk or plan.offload_bytes:
        runner.offload_cache = OffloadCache(runner.config, runner.costs, plan.offload_bytes, disk)
    if not model.settings.drafts:
        return EngineCore(runner), contexts
    draft_model: DraftModel | MTPDrafter | None = None
    if isinstance(context, MTPContext):
        draft_model = mtp.build_drafter(context, runner.config, lambda: core.apply_kv_ops())
    elif draft and plan.draft_config:
        _check_same_vocabulary(model, draft)
        draft_runner, context = _build_runner(draft, plan.draft_config)
        contexts.append(context)
        context_length = choose_context_length(draft, limit=runner.config.cells)
        draft_model = DraftModel(draft_runner, context_length, draft.vocab.size, model.vocab.size)
    proposer = Proposer(runner.config, runner.costs, draft_model, model.settings.n_draft)
    core = EngineCore(runner, proposer)
    return core, contexts


def _build_runner(
    model: Model, config: SchedulerConfig, head: Model | None = None
) -> tuple[ModelRunner, Context]:
    """Allocate a context and its model runner. Context shift is turned on if it is set and the model allows it."""
    size = context_size_of(config, model.threads)
    context = MTPContext(model, size, head) if head else Context(model, size)
    if model.settings.context_shift:
        if config.checkpointed or model.needs_single_sequence or not context.can_shift:
            log.warning("context_shift does nothing: the memory of %s cannot be shifted.", model.path.name)
        else:
            config = replace(config, context_shift=True)
    costs = StepCostModel(_warm_up(model, context), config.device)
    return ModelRunner(context, config, costs), context


def _warm_up(model: Model, context: Context) -> float:
    """Decode two tokens, and return the seconds that the second took, as a first estimate of a step's cost.

    This also pages the weights in, which the first request would otherwise wait for.
    """
    for position in range(2):
        context.add(0, position, [model.vocab.bos or 0], outputs=1)
        started = time.perf_counter()
        context.decode()
        seconds = time.perf_counter() - started
    context.truncate_kv(0, 0)
    return seconds


def _open_disk_cache(model: Model, spec: LoadSpec, plan: MemoryPlan) -> DiskCache | None:
    settings = model.settings
    if not (settings.cache_disk and model.can_offload):
        return None
    folder = Path(settings.prompt_cache_path or spec.cache_folder)
    if settings.prompt_cache_path and os.path.isfile(folder):  # noqa: PTH113 (never raises)
        folder = folder.with_name(f"{folder.name}.corral")
        log.warning(
            "%s is another program's file, so the cache is kept in %s.", settings.prompt_cache_path, folder
        )
    identity = _cache_identity(model, spec, plan)
    return DiskCache(folder, settings.cache_disk, model.path, identity, read_only=settings.prompt_cache_ro)


def _cache_identity(model: Model, spec: LoadSpec, plan: MemoryPlan) -> str:
    """Describe all that a saved KV state depends on, so that the disk cache reuses only states that match.

    libllama checks little of this itself, so any new setting that changes the KV cache must be added here.
    """
    settings = model.settings
    changes = {
        "adapters": [(persistent_stamp(adapter.path), adapter.scale) for adapter in model.adapters],
        "projector": persistent_stamp(spec.mmproj) if spec.mmproj else None,
        "MTP head": plan.has_mtp_head and [persistent_stamp(path) for path in spec.mtp_head or spec.parts],
        "overrides": sorted(model.overrides.items()),
        "rope": model.rope,
        "cache types": None if settings.cache_types == ("f16", "f16") else settings.cache_types,
        # Without flash attention, the V cache is stored transposed.
        "no flash attention": settings.flash_attention is False,
        # Each kernel rounds in its own way, and a restored prefix must equal a computed one.
        "CPU kernels": native.build_id() if model.uses_own_kernels else None,
    }
    weights = [persistent_stamp(path) for path in spec.parts]
    return repr((weights, library.build_id(), *((name, value) for name, value in changes.items() if value)))


def _check_same_vocabulary(model: Model, draft: Model) -> None:
    vocab, draft_vocab = model.vocab, draft.vocab
    ordinary = set(range(min(vocab.size, draft_vocab.size))) - vocab.controls - draft_vocab.controls
    differing = sum(vocab.name(token) != draft_vocab.name(token) for token in ordinary)
    if differing + abs(vocab.size - draft_vocab.size) > _VOCAB_TOLERANCE_TOKENS:
        raise draft_model_error(draft.path, model.path)


def draft_model_error(draft: Path, model: Path) -> ModelError:
    """Make the error for a draft model that does not suit the model."""
    return ModelError(
        f"{draft} cannot draft for {model}: it needs the same vocabulary. "
        "Choose a smaller language model of the same family."
    )
