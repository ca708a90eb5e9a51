"""Where a model lies on a GPU that is too small for it. The tests use a real GPU if there is one."""

import logging
import subprocess
import sys

import pytest

import corral
from corral.llama import devices
from corral.runtime import machine
from tests import architectures, multimodal, simulated_gpu, tiny

MIB = 2**20
RESERVE_MIB = 1024


@pytest.fixture(autouse=True)
def _steady_ram(monkeypatch):
    """Plans depend on the free RAM, which other programs would change from one estimate to the next."""
    monkeypatch.setattr(machine, "free_bytes", lambda _: 16 * 2**30)


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """Models of real sizes, by name: 17 GB of experts, 1.4 GB of experts, and 1.5 GB of dense layers."""
    folder = tmp_path_factory.mktemp("hollow")
    kinds = {"moe-30b": (True, 48), "moe-2b": (True, 4), "dense": (False, 48)}
    return {
        name: simulated_gpu.write_hollow(folder / f"{name}.gguf", experts=experts, layers=layers)
        for name, (experts, layers) in kinds.items()
    }


@pytest.fixture
def simulate(gpu_backend, tmp_path, monkeypatch):
    """A function that gives new workers simulated cards of these sizes, and returns the settings that choose them."""

    def simulate(*mib, hidden_mib=0):
        (tmp_path / "held").mkdir(exist_ok=True)
        variables = simulated_gpu.environment(gpu_backend, tmp_path / "held", *mib, hidden_mib=hidden_mib)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return {"accelerator": "simulated"}

    return simulate


@pytest.fixture
def card(gpus, simulate):
    """A function that returns the settings with which a model finds this many MiB of one GPU free."""

    def card(mib):
        if not gpus:
            return simulate(mib)
        surplus_mib = devices.describe(gpus[0].handle).free_bytes // MIB - mib
        if surplus_mib < 0:
            pytest.skip(f"The GPU has less than {mib} MiB free.")
        return {"split_mode": "none", "fit_target": RESERVE_MIB + surplus_mib}

    return card


@pytest.fixture
def engine():
    with corral.Engine(threads=1, cache_disk=0) as engine:
        yield engine


@pytest.mark.parametrize("mib", [8192, 12288, 16384])
def test_experts_spill_and_attention_stays(engine, hollow, card, mib):
    model, settings = hollow["moe-30b"], card(mib)
    plan = engine.estimate(model, context=32768, **settings)
    [gpu] = plan.gpu_memory
    assert (plan.gpu_layers, plan.layers, plan.memory.cache) == (49, 49, 0)
    assert gpu.cache >= 32768 * 48 * 2 * 512 * 2
    # No further layer's experts would fit.
    layer_bytes = 3 * 128 * 768 * 2048 * 18 // 32
    assert 0 <= (mib - RESERVE_MIB) * MIB - gpu.total < layer_bytes
    assert plan.memory.weights == pytest.approx(plan.cpu_expert_layers * layer_bytes, abs=MIB)


def test_a_gpu_never_shortens_the_default_context(engine, hollow, card):
    model = hollow["dense"]
    without = engine.estimate(model, accelerator="cpu").context
    plans = [engine.estimate(model, **card(mib)) for mib in (512, 1400, 3072, 12288)]
    assert all(plan.context >= min(without, 32768) for plan in plans)
    none, few, some, every = (plan.gpu_layers for plan in plans)
    assert (none, every, plans[0].gpu_memory) == (0, 49, ())
    assert none < few < some < every


def test_the_kv_cache_is_sized_from_the_gpu_and_not_from_ram(hollow, card):
    with corral.Engine(memory="1GB") as engine:
        plan = engine.estimate(hollow["dense"], **card(12288))
    assert (plan.context, plan.memory.cache) == (40960, 0)
    assert plan.gpu_memory[0].cache > 6 * 2**30


def test_settings_leave_the_kv_cache_in_ram_or_fix_the_layers(engine, hollow, card):
    model, settings = hollow["dense"], card(3072)
    low_vram = engine.estimate(model, low_vram=True, **settings)
    assert (low_vram.gpu_layers, low_vram.gpu_memory[0].cache) == (49, 0)
    assert engine.estimate(model, gpu_layers=5, **settings).gpu_layers == 5
    squeezed = engine.estimate(model, gpu_layers=99, **settings)
    assert squeezed.gpu_layers == 49
    assert 2048 < squeezed.context < 8192 and squeezed.memory.gpu <= 2048 * MIB


def test_llama_servers_settings_place_the_experts(engine, hollow, card):
    def weights_in_ram(**settings):
        plan = engine.estimate(hollow["moe-2b"], context=2048, **card(4096), **settings)
        return plan.cpu_expert_layers, round(plan.memory.weights / (128 * 768 * 2048 * 18 / 32))

    assert weights_in_ram(n_cpu_moe=1) == (1, 3)
    assert weights_in_ram(cpu_moe=True) == (4, 12)
    assert weights_in_ram(override_tensor=r"blk\.[01]{1,2}\.ffn_down_exps=CPU,blk\.3\.ffn_up_exps=cpu") == (
        0,
        3,
    )
    with pytest.raises(corral.ModelError, match="names the device GPU7, but those in use are CPU, "):
        weights_in_ram(override_tensor="exps=GPU7")
    with pytest.raises(corral.ModelError, match="Check the patterns of override_tensor"):
        weights_in_ram(override_tensor="exps(=CPU")
    with pytest.raises(corral.InvalidRequestError, match="PATTERN=DEVICE"):
        weights_in_ram(override_tensor="exps")


def test_the_gpu_still_computes_prefill_with_no_layer_on_it(engine, hollow, card):
    settings = card(4096) | {"gpu_layers": 0}
    [gpu] = engine.estimate(hollow["dense"], **settings).gpu_memory
    assert gpu.weights == gpu.cache == 0 < gpu.compute
    assert not engine.estimate(hollow["dense"], op_offload=False, **settings).gpu_memory


def test_a_prediction_block_keeps_no_layer_off_the_gpu(engine, architecture, card):
    plan = engine.estimate(architecture("qwen35+mtp"), gpu_layers=999, **card(4096))
    input_embeddings = 256 * 4 * len(tiny.TOKENS)
    assert (plan.memory.cache, plan.memory.weights) == (0, input_embeddings)


@pytest.mark.parametrize("arch", ["qwen35moe", "gemma4"])
def test_the_estimate_with_a_prediction_head_is_what_is_allocated(engine, simulate, tmp_path, arch):
    model, head = architectures.write_with_side_head(tmp_path, arch)
    settings = simulate(2048) | {"context": 2048}
    without, facts = engine.estimate(model, mtp=False, **settings), engine.load(model, **settings)
    assert facts.gpu_memory[0].weights - without.gpu_memory[0].weights > 0.8 * head.stat().st_size
    engine.complete(model, [*range(270, 320)] * 12, max_tokens=4)
    held_bytes = simulated_gpu.held_bytes(tmp_path / "held", engine.status()[0].pid)
    assert held_bytes == pytest.approx(facts.memory.gpu, rel=0.001)


def test_a_prediction_head_displaces_no_layer(engine, architecture, simulate):
    model, settings = architecture("glm4moe+mtp"), {"context": 32768, "kv_tokens": 32768, "batch_tokens": 64}
    without = engine.estimate(model, mtp=False, **settings, **simulate(2048))
    plan = engine.estimate(model, **settings, **simulate(RESERVE_MIB + without.memory.gpu // MIB + 1))
    assert (plan.gpu_layers, plan.context, plan.gpu_memory[0].weights) == (
        3,
        32768,
        without.gpu_memory[0].weights,
    )


def test_the_projector_counts_where_it_lies(engine, dense, card, tmp_path):
    projector = multimodal.write_projector(tmp_path / "mmproj.gguf")
    on_gpu, in_ram = (
        engine.estimate(dense, mmproj=projector, mmproj_offload=offload, **card(4096))
        for offload in (True, False)
    )
    assert on_gpu.gpu_memory[0].weights - in_ram.gpu_memory[0].weights == projector.stat().st_size
    assert in_ram.memory.weights - on_gpu.memory.weights == projector.stat().st_size


def test_the_sizes_follow_the_device(engine, architecture, simulate, tmp_path):
    def loaded_on(mib):
        facts = engine.load(architecture("qwen35"), context=256, **simulate(mib))
        held = simulated_gpu.held_bytes(tmp_path / "held", engine.status()[0].pid)
        assert held == pytest.approx(facts.memory.gpu, rel=0.001)
        engine.unload(architecture("qwen35"))
        return facts.gpu_memory[0]

    small, large = loaded_on(8192), loaded_on(81920)
    assert large.cache > 1.5 * small.cache  # It has twice the recurrent states.
    assert large.compute > 2 * small.compute  # Its batch is four times as large.


def test_a_divided_model_answers_as_it_does_on_the_cpu(engine, architecture, card):
    def logprobs(**settings):
        engine.load(model, context=256, **settings)
        reply = engine.complete(model, [*range(270, 320)], max_tokens=1, prompt_logprobs=0)
        return [entry.logprob for entry in reply.choices[0].prompt_logprobs[1:]]

    model = architecture("qwen35moe")
    assert logprobs(n_cpu_moe=1, **card(2048)) == pytest.approx(logprobs(accelerator="cpu"), abs=0.03)


def test_each_of_several_gpus_is_filled(engine, hollow, simulate):
    plan = engine.estimate(hollow["moe-30b"], context=8192, **simulate(8192, 4096))
    assert plan.gpu_layers == 49
    for gpu, mib in zip(plan.gpu_memory, (8192, 4096), strict=True):
        assert 0.8 < gpu.total / ((mib - RESERVE_MIB) * MIB) <= 1


def test_a_nearly_full_gpu_does_not_hold_a_free_one_back(engine, hollow, simulate):
    plan = engine.estimate(hollow["dense"], **simulate(1100, 12288))
    assert (plan.gpu_layers, [gpu.id for gpu in plan.gpu_memory]) == (49, ["SIM1"])


@pytest.mark.parametrize("mode", ["row", "tensor"])
def test_every_split_mode_loads(engine, architecture, simulate, caplog, mode):
    facts = engine.load(architecture("qwen3"), split_mode=mode, context=256, **simulate(2048, 2048))
    assert all(gpu.weights for gpu in facts.gpu_memory)
    assert ("split_mode is layer and not row" in caplog.text) == (mode == "row")


def test_a_failed_allocation_shrinks_the_plan_and_the_estimate_is_what_is_allocated(
    engine, hollow, simulate, caplog, tmp_path
):
    caplog.set_level(logging.INFO)
    model, settings = hollow["moe-2b"], simulate(2560, hidden_mib=1600) | {"context": 2048, "mmap": True}
    assert engine.estimate(model, **settings).cpu_expert_layers == 0
    facts = engine.load(model, **settings)
    assert (facts.context, facts.gpu_layers, facts.cpu_expert_layers) == (2048, 5, 2)
    assert "Trying again with a KV cache of" in caplog.text
    assert "5 of 5 layers on SIM0, with the experts of 2 in RAM. SIM0: about" in caplog.text
    assert engine.complete(model, "a", max_tokens=1).usage.completion_tokens == 1
    held_bytes = simulated_gpu.held_bytes(tmp_path / "held", engine.status()[0].pid)
    assert held_bytes == pytest.approx(facts.memory.gpu, rel=0.001)


def test_a_plan_that_cannot_shrink_names_the_settings_that_fix_it(engine, hollow, simulate):
    with pytest.raises(
        corral.ModelError, match=r"does not fit in the GPU .* leave out context or gpu_layers"
    ):
        engine.load(hollow["dense"], gpu_layers=99, context=2048, **simulate(1100))


def test_an_idle_model_is_evicted_for_the_gpu_and_one_in_ram_stays(engine, tiny_models, simulate):
    settings = simulate(RESERVE_MIB + 22) | {"kv_tokens": 32768, "context": 256, "batch_tokens": 16}
    engine.load(tiny_models["recurrent"], accelerator="cpu")
    first = engine.load(tiny_models["dense"], **settings)
    second = engine.load(tiny_models["hybrid"], **settings)
    assert first.gpu_layers == second.gpu_layers == 3
    assert [model.name for model in engine.status()] == ["recurrent", "hybrid"]


def test_show_says_what_would_lie_where(hollow, simulate):
    simulate(12288)
    command = [sys.executable, "-m", "corral", "show", hollow["moe-30b"]]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = dict(line.split("  ", 1) for line in shown.splitlines())
    assert "49 of 49 layers on " in rows["placement"] and "with the experts of" in rows["placement"]
    assert "of weights" in rows["RAM"] and "KV cache" not in rows["RAM"]
