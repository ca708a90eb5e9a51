"""Builds the scheduler of a model that generates: its context, its cache tiers and its drafter."""

from corral.core.errors import ModelError
from corral.core.loading import Loading
from corral.core.settings import Settings
from corral.engine import sizing
from corral.engine.costs import StepCosts
from corral.engine.drafts.drafter import Drafter
from corral.engine.drafts.model import DraftModel
from corral.engine.runner import Runner
from corral.engine.scheduler import Scheduler
from corral.engine.tiers.disk import Disk
from corral.engine.tiers.store import Store
from corral.llama import footprint, library
from corral.llama.context import Context, Shape
from corral.llama.model import Model

# Sizes of one family pad their vocabularies differently.
_PADDING_TOKENS = 256


def build_scheduler(model: Model, loading: Loading, threads: int, free_bytes: int) -> Scheduler:
    settings = loading.settings
    runner = _runner(model, settings, threads, free_bytes)
    disk = (
        Disk(loading.cache_folder, settings.cache_disk, model.path, _identity(loading))
        if settings.cache_disk
        else None
    )
    ram_bytes = sizing.choose_ram_tier_bytes(settings, free_bytes)
    if disk or ram_bytes:
        runner.store = Store(runner.limits, runner.costs, ram_bytes, disk)
    if not settings.drafts:
        return Scheduler(runner)
    draft_model = None
    if loading.draft_model:
        small = Model(loading.draft_model, mapped=sizing.should_map([loading.draft_model], free_bytes))
        _check_same_vocabulary(model, small)
        same_pool = Settings(kv_tokens=runner.limits.cells)
        context = sizing.choose_context(small, same_pool, most=runner.limits.cells)
        draft_runner = _runner(small, same_pool, threads, free_bytes)
        draft_model = DraftModel(draft_runner, context, small.vocab.size, model.vocab.size)
    return Scheduler(runner, Drafter(runner.limits, runner.costs, draft_model))


def _runner(model: Model, settings: Settings, threads: int, free_bytes: int) -> Runner:
    measured = footprint.measure(model, threads)
    limits = sizing.choose_limits(model, measured, settings, free_bytes)
    shape = Shape(limits.cells, limits.sequence_ids, limits.step_tokens, limits.step_outputs, threads)
    return Runner(Context(model, shape), limits, StepCosts(measured.step_seconds, limits.alike_tokens))


def _identity(loading: Loading) -> str:
    """All that shapes a stored state; libllama checks none of it. A setting that does so must be added here."""
    files = [(path.resolve(), path.stat()) for path in loading.parts]
    weights = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in files]
    return repr((weights, library.build()))


def _check_same_vocabulary(model: Model, small: Model) -> None:
    ours, theirs = model.vocab, small.vocab
    ordinary = set(range(min(ours.size, theirs.size))) - ours.controls - theirs.controls
    differing = sum(ours.name(token) != theirs.name(token) for token in ordinary)
    if small.pools or differing + abs(ours.size - theirs.size) > _PADDING_TOKENS:
        raise ModelError(
            f"{small.path} cannot draft for {model.path}: it needs the same vocabulary. "
            "Choose a smaller language model of the same family."
        )
