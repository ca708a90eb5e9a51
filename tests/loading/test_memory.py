"""Tests of the memory estimate against what libllama then allocates, and of the sizes chosen under a budget."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from corral.backends.llamacpp.kv_sizes import CacheRates, KVSizer
from corral.backends.llamacpp.memory import Budget
from corral.config.model import Settings
from corral.core.errors import ModelError
from corral.engine.device_profile import CPU, LARGE_GPU, SMALL_GPU
from corral.llama import devices, library, memory_breakdown
from corral.llama.context import Context
from corral.llama.devices import Device
from corral.llama.model import Model, UnallocatedModel
from corral.llama.params import ContextSize, Placement
from tests import tiny
from tests.loading.steps import generate, usage

PLENTY = 2**32
CARD = Device(1, "cuda", "card", is_gpu=True, uses_ram=False, free_bytes=0, total_bytes=0)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_unallocated_model_finds_what_a_token_adds_to_a_saved_state(tiny_models, kind):
    rates = CacheRates.of(UnallocatedModel([tiny_models[kind]], Settings()))
    with closing(Context(Model(tiny_models[kind]), ContextSize(256, 1, 1, 1, 1))) as context:
        sizes = []
        for position in range(2):
            context.add(0, position, [1], outputs=1)
            context.decode()
            sizes.append(context.state_bytes(0, partial_only=False))
    # A saved cell also holds its position and its owners.
    assert rates.cell + rates.window_cell == pytest.approx(sizes[1] - sizes[0], abs=48)
    assert (bool(rates.window_cell), bool(rates.recurrent)) == (
        "window" in kind,
        kind not in ("dense", "window"),
    )


@pytest.mark.parametrize("settings", [{"kv_tokens": 1024}, {"context": 1500, "cache_type_k": "q4_0"}])
def test_the_estimate_is_what_a_real_model_then_allocates(loader, smol, settings):
    backend = loader(smol, mmap=True, accelerator="cpu", **settings).load(1, PLENTY)
    estimate, real = backend.facts.memory, memory_breakdown.measure(backend._contexts[0].handle, Placement())
    assert estimate.weights == pytest.approx(smol.stat().st_size, rel=0.03)
    assert estimate.cache == real.cache[0]
    assert estimate.compute == pytest.approx(real.compute[0] + 128 * 49152 * 4, rel=0.01)


def test_a_build_that_does_not_tell_its_sizes_is_an_error(loader, monkeypatch):
    monkeypatch.setattr(library, "exports", lambda _: False)
    with pytest.raises(ModelError, match="does not tell its memory use"):
        loader()


def test_a_causal_embedder_is_not_charged_for_logits(loader, smol):
    memory = loader(smol, overrides="llama.pooling_type=int:3", context=4096).wanted.memory
    assert memory.compute < 4096 * 49152 * 4 / 4


def test_an_allocation_that_fails_in_ram_shrinks_the_kv_cache(smol, tmp_path):
    script = f"""
import resource, psutil, pathlib
from corral.backends.llamacpp.loader import Loader, LoadSpec, Settings
settings = Settings(cache_type_k="f32", cache_type_v="f32", cache_disk=0, accelerator="cpu")
loader = Loader(LoadSpec([pathlib.Path({str(smol)!r})], "chat", None, pathlib.Path(), settings), 2**35)
limit = psutil.Process().memory_info().vms + loader.wanted.memory.weights + loader.wanted.memory.cache
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(loader.wanted.kv_tokens, loader.load(1, 2**35).facts.kv_tokens)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert "Trying again with a KV cache of" in ended.stderr
    wanted, loaded = map(int, ended.stdout.split())
    assert 2048 <= loaded < wanted


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_budget_from_the_least_up_is_kept_and_works(loader, tiny_models, kind):
    ready = loader(tiny_models[kind], draft=tiny_models[kind], accelerator="cpu")
    budgets = [ready.least_bytes + extra for extra in (0, 10**6, 10**7, 10**8)] + [ready.wanted.memory.total]
    plans = [ready.planner.plan(Budget(budget, {})) for budget in budgets]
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
        return loader(**settings).wanted.memory.weights

    assert weights(draft=dense) == 2 * weights()
    assert weights(lora=loras[0]) == weights(mmproj=loras[0]) == weights() + loras[0].stat().st_size


def test_progress_rises_to_one(loader, dense):
    progress = []
    loader(draft=dense).load(1, PLENTY, progress.append)
    assert len(progress) > 3
    assert progress == sorted(set(progress))
    assert progress[-1] == 1


def test_gpus_are_chosen_by_kind_and_number():
    built_in = replace(CARD, handle=4, kind="vulkan", uses_ram=True)
    found = [*(one for one in devices.find_all() if not one.is_gpu), built_in, CARD, replace(CARD, handle=2)]

    def chosen(**settings):
        return [gpu.handle for gpu in devices.choose(Settings(**settings), found)]

    assert found[0].kind == "cpu"
    assert chosen() == [1, 2]
    assert chosen(accelerator="Vulkan") == [4]
    found.append(replace(CARD, handle=5, kind="vulkan"))
    assert (chosen(accelerator="vulkan"), chosen(accelerator="vulkan", gpus="0,1")) == ([5], [4, 5])
    assert chosen(gpus=1) == chosen(split_mode="none", main_gpu=1) == [2]
    assert chosen(accelerator="cpu") == chosen(gpu_layers=0, op_offload=False) == []
    for bad in ({"gpus": 2}, {"main_gpu": 2}, {"tensor_split": "1,1,1"}):
        with pytest.raises(ModelError, match=next(iter(bad))):
            chosen(**bad)


@pytest.mark.parametrize(
    ("gib", "gpu_layers", "settings", "profile"),
    [
        (8, 99, {}, SMALL_GPU),
        (24, 99, {}, LARGE_GPU),
        (24, 1, {}, CPU),
        (24, 99, {"override_tensor": "ffn_up=cpu"}, CPU),
        (24, 99, {"override_tensor": "ffn_up=CUDA0"}, LARGE_GPU),
    ],
)
def test_a_model_has_a_gpus_profile_only_if_all_its_layers_lie_there(
    dense, gib, gpu_layers, settings, profile
):
    sizer = KVSizer(UnallocatedModel([dense], Settings.from_keywords(settings)))
    placement = Placement((replace(CARD, total_bytes=gib * 2**30),), gpu_layers=gpu_layers)
    assert sizer.config(sizer.least, placement).device == profile
