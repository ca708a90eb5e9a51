"""Tests of the memory estimate against what libllama then allocates, and of the sizes chosen under a budget."""

from contextlib import closing
from dataclasses import replace

import pytest

from corral.backends.llamacpp.memory import MemoryPlanner
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.core.errors import ModelError
from corral.llama import devices, library
from corral.llama.context import Context
from corral.llama.devices import Device
from corral.llama.log_parsing import Footprint
from corral.llama.model import Model, UnallocatedModel
from corral.llama.params import ContextSize
from tests import tiny
from tests.loading.steps import generate, usage

PLENTY = 2**32
CARD = Device(1, "cuda", "card", is_gpu=True, uses_ram=False, free_bytes=0, total_bytes=0)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_unallocated_model_finds_what_a_token_adds_to_a_saved_state(tiny_models, kind):
    footprint = UnallocatedModel(tiny_models[kind], Settings()).footprint(ContextSize(8192, 64, 512, 64, 1))
    with closing(Context(Model(tiny_models[kind]), ContextSize(256, 1, 1, 1, 1))) as context:
        sizes = []
        for position in range(2):
            context.add(0, position, [1], outputs=1)
            context.decode()
            sizes.append(context.state_bytes(0, partial_only=False))
    # A saved cell also holds its position and its owners.
    assert footprint.cell + footprint.window_cell == pytest.approx(sizes[1] - sizes[0], abs=48)
    assert (bool(footprint.window_cell), bool(footprint.recurrent)) == (
        "window" in kind,
        kind not in ("dense", "window"),
    )


@pytest.mark.parametrize("settings", [{"kv_tokens": 1024}, {"context": 1500, "cache_type_k": "q4_0"}])
def test_the_estimate_is_what_a_real_model_then_allocates(loader, smol, settings):
    ready = loader(smol, mmap=True, **settings)
    with library.capture_log() as logged:
        backend = ready.load(1, PLENTY)
    estimate, cells = backend.facts.memory, backend.facts.kv_tokens
    real = Footprint.from_log("".join(logged), sequences=65)
    assert estimate.weights == pytest.approx(smol.stat().st_size, rel=0.03)
    assert estimate.cache == pytest.approx(real.cell * cells, rel=0.01)
    assert estimate.compute == pytest.approx(real.host_compute + 128 * real.output, rel=0.15)


@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("llama_kv_cache: size", "KV cache"),
        ("compute buffer size", "compute buffer"),
        ("output buffer size", "output buffer"),
    ],
)
def test_a_size_that_is_missing_from_the_log_is_an_error(dense, line, part):
    with library.capture_log() as logged:
        UnallocatedModel(dense, Settings()).footprint(ContextSize(256, 1, 64, 1, 1))
    with pytest.raises(ModelError, match=f"did not log the size of the {part}"):
        Footprint.from_log("".join(logged).replace(line, "reworded"), sequences=1)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_budget_from_the_least_up_is_kept_and_works(loader, tiny_models, kind):
    ready = loader(tiny_models[kind], draft=tiny_models[kind])
    budgets = [ready.least_bytes + extra for extra in (0, 10**6, 10**7, 10**8)] + [ready.wanted.memory.total]
    plans = [ready.plan(budget) for budget in budgets]
    assert all(plan.estimate.total <= budget for plan, budget in zip(plans, budgets, strict=True))
    cells = [plan.config.cells for plan in plans]
    assert cells == sorted(cells)
    assert (cells[0], plans[0].offload_bytes < 10**6, cells[-1]) == (2048, True, 8192)
    backend = ready.load(1, ready.least_bytes)
    assert backend.facts.context == 2048
    assert usage(backend, generate("red " * 40)).completion_tokens == 4


def test_what_cannot_fit_is_refused_before_any_weight_is_read(loader):
    ready, progress = loader(context=2**24), []
    with pytest.raises(ModelError, match=r"needs .* 8.6 GB of cache .* lower the context"):
        ready.load(1, ready.least_bytes - 1, progress.append)
    assert not progress


def test_draft_model_adapters_and_projector_count_as_weights(loader, dense, loras):
    def weights(**settings):
        return loader(**settings).plan(PLENTY).estimate.weights

    assert weights(draft=dense) == 2 * weights()
    assert weights(lora=loras[0]) == weights(mmproj=loras[0]) == weights() + loras[0].stat().st_size


def test_progress_rises_to_one(loader, dense):
    progress = []
    loader(draft=dense).load(1, PLENTY, progress.append)
    assert len(progress) > 3
    assert progress == sorted(set(progress))
    assert progress[-1] == 1


def test_gpu_layers_and_the_kv_cache_follow_the_gpus_memory(smol, tmp_path):
    def plan(free_bytes, **settings):
        spec = LoadSpec([smol], "chat", None, tmp_path, Settings(**settings))
        card = replace(CARD, free_bytes=2**29 + free_bytes)
        return MemoryPlanner(spec, UnallocatedModel(smol, spec.settings), None, [card], 0).best(
            PLENTY, PLENTY
        )

    none, some, tight, roomy = plan(0), plan(2 * 10**8), plan(4 * 10**8), plan(10**10)
    assert none.gpu_layers == 0 < some.gpu_layers < tight.gpu_layers == roomy.gpu_layers == 31
    assert some.estimate.gpu <= 2 * 10**8
    assert 8192 <= tight.config.cells < roomy.config.cells
    assert plan(2 * 10**8, low_vram=True).gpu_layers == 31
    assert plan(10**10, gpu_layers=5).gpu_layers == 5


def test_gpus_are_chosen_by_kind_and_number():
    built_in = replace(CARD, handle=4, kind="vulkan", uses_ram=True)
    found = [*(one for one in devices.find_all() if not one.is_gpu), built_in, CARD, replace(CARD, handle=2)]

    def chosen(**settings):
        return [gpu.handle for gpu in devices.choose(Settings(**settings), found)]

    assert found[0].kind == "cpu"
    assert chosen() == [1, 2]
    assert chosen(accelerator="Vulkan") == [4]
    assert chosen(gpus=1) == chosen(split_mode="none", main_gpu=1) == [2]
    assert chosen(accelerator="cpu") == chosen(gpu_layers=0) == []
    for bad in ({"gpus": 2}, {"main_gpu": 2}, {"tensor_split": "1,1,1"}):
        with pytest.raises(ModelError, match=next(iter(bad))):
            chosen(**bad)
