"""Corral's attention and matrix product, in every form that this processor runs, through real ggml and libllama."""

import os
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from corral.llama import devices, ggml, hooks, native
from tests import tiny
from tests.kernels import F16, Q8_0, Attention, logits_of, multiply, random_attention

EXAMPLES = int(os.environ.get("FUZZ", 24))


@pytest.fixture(scope="module", params=native.instruction_sets() or ["missing"])
def hook(request):
    yield (hook := hooks.Hook(request.param))
    hook.close()


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_attention_agrees_with_float64(hook, seed):
    case, calls = random_attention(seed), hook.calls
    np.testing.assert_allclose(case.compute(hook, threads=1 + seed % 5), case.in_float64(), atol=5e-5, rtol=0)
    assert hook.calls == calls + 1


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
def test_a_tokens_result_depends_only_on_the_keys_that_it_sees(hook, seed):
    case = random_attention(1000 + seed)
    together = case.compute(hook, threads=2 + seed % 3)
    assert np.array_equal(together, case.compute(hook, threads=1))
    index, token = (np.random.default_rng(seed).integers(size) for size in case.queries.shape[:2])
    cells = np.arange(len(case.keys)) if case.cells is None else case.cells[index]
    biases = np.zeros(len(cells)) if case.mask is None else case.mask[index, token]
    seen = (
        np.append(np.flatnonzero(biases > -np.inf), biases.argmin())
        if biases.min() == -np.inf
        else slice(None)
    )
    alone = replace(
        case,
        queries=case.queries[index, token][None, None],
        cells=cells[seen][None],
        mask=biases[seen][None, None],
    )
    assert np.array_equal(alone.compute(hook, threads=3)[0, 0], together[index, token])


def test_the_reference_is_what_ggml_computes():
    for seed in range(8):
        case = replace(random_attention(seed), key_type=F16, value_type=F16)
        np.testing.assert_allclose(case.compute(), case.in_float64(), atol=0.03)


def test_a_hidden_cell_is_never_read_and_a_visible_nan_shows(hook):
    ones = np.ones((20, 1, 64), np.float32)
    keys = ones.copy()
    keys[7] = np.nan
    mask = np.where(np.arange(20) == 7, -np.inf, 0)[None, None]
    case = Attention(ones[None, :1], keys, keys, mask)
    assert np.array_equal(case.compute(hook), ones[None, :1])
    assert np.isnan(replace(case, values=ones, mask=None).compute(hook)).all()


@pytest.mark.parametrize(
    ("size", "changes"),
    [(72, {}), (64, {"max_bias": 8}), (64, {"key_type": gguf.GGMLQuantizationType.Q5_1})],
    ids=["head size", "ALiBi", "cache type"],
)
def test_other_kinds_of_attention_are_left_to_ggml(hook, size, changes):
    cache = np.random.default_rng(0).standard_normal((9, 2, size), np.float32)
    case, calls = Attention(cache[None, :3], cache, cache, -np.ones((1, 3, 9)), **changes), hook.calls
    assert np.array_equal(case.compute(hook), case.compute())
    assert hook.calls == calls


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
def test_a_matrix_product_is_no_further_from_float64_than_ggmls_in_any_batch(hook, seed):
    rng = np.random.default_rng(seed)
    kind, rows, columns = (Q8_0, F16)[seed % 2], rng.choice([1, 16, 47, 200]), 32 * rng.integers(1, 20)
    weights = rng.standard_normal((rows, columns), np.float32)
    inputs = rng.standard_normal((rng.integers(1, 3), rng.choice([1, 2, 7, 64, 133]), columns), np.float32)
    weights[0], inputs[0, 0], inputs[-1, -1, :32] = -1, 1, 0  # The largest sums, and a block with no scale.
    exact = inputs.astype(np.float64) @ gguf.dequantize(gguf.quantize(weights, kind), kind).T
    calls = hook.calls
    ours = multiply(weights, inputs, hook, threads=1 + seed % 5, kind=kind)
    assert np.abs(ours - exact).max() <= np.abs(multiply(weights, inputs, kind=kind) - exact).max() + 1e-3
    if hook.calls > calls:  # Only the forms for x86 have products.
        assert np.array_equal(multiply(weights, inputs[-1, -1:], hook, kind=kind)[0], ours[-1, -1])


def test_products_are_left_to_ggml_beside_an_accelerator(monkeypatch):
    monkeypatch.setattr(devices, "has_accelerator", lambda: True)
    with closing(hooks.Hook()) as hook:
        multiply(np.ones((16, 32), np.float32), np.ones((2, 32), np.float32), hook)
        assert hook.calls == 0


def test_another_layout_of_tensors_is_refused(monkeypatch):
    data_address = ggml.data_address
    monkeypatch.setattr(ggml, "data_address", lambda tensor: data_address(tensor) + 8)
    with pytest.raises(hooks.UnavailableError, match="not laid out"):
        hooks.Hook()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_model_gives_ggmls_logits(tiny_models, kind):
    ours, calls = logits_of(tiny_models[kind], [100, 1, 1, 48])
    theirs, no_calls = logits_of(tiny_models[kind], [100, 1, 1, 48], cpu_kernels="ggml")
    assert (calls > 0, no_calls) == (kind != "recurrent", 0)
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)


@pytest.mark.skipif(
    "avx2" not in native.instruction_sets(), reason="Elsewhere the matrix products are ggml's."
)
def test_a_real_models_logits_do_not_depend_on_the_batch_size(smol):
    assert np.array_equal(logits_of(smol, [150])[0], logits_of(smol, [70, 1, 1, 2, 13, 63])[0])


def test_without_the_library_ggml_computes(dense, monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", tuple)
    monkeypatch.setattr(hooks, "why_unavailable", hooks.why_unavailable.__wrapped__)
    assert "without its native library" in hooks.why_unavailable()
    logits, calls = logits_of(dense, [150])
    assert calls == 0
    assert np.array_equal(logits, logits_of(dense, [150], cpu_kernels="ggml")[0])
