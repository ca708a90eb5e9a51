import ctypes
from collections import Counter

import llama_cpp
import numpy as np
import pytest

from corral import ModelError, Options
from corral.engine.sampling import Sampler, likeliest
from corral.engine.tokens import as_tokens

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
PROBABILITIES = np.array([0.50, 0.25, 0.12, 0.07, 0.04, 0.02])


def pick(logits, history=(), prompt_length=0, seed=0, banned=(), **options):
    sampler = Sampler(Options(**OFF | options), seed, 0, banned)
    return sampler.pick(np.array(logits, np.float32), as_tokens(history), prompt_length)


def draws(logits, count, **options):
    sampler = Sampler(Options(**OFF | options), 1, 0, ())
    history = as_tokens()
    for _ in range(count):
        history.append(sampler.pick(np.array(logits, np.float32), history, 0))
    return Counter(history)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_draws_follow_the_tempered_distribution(temperature):
    counts = draws(np.log(PROBABILITIES), 8000, temperature=temperature)
    expected = PROBABILITIES ** (1 / temperature)
    assert [counts[token] / 8000 for token in range(6)] == pytest.approx(expected / expected.sum(), abs=0.02)


def kept_by_llama_cpp(logits, top_k=0, typical_p=1.0, top_p=1.0, min_p=0.0):
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for sampler in (
        llama_cpp.llama_sampler_init_top_k(top_k),
        llama_cpp.llama_sampler_init_typical(typical_p, 1),
        llama_cpp.llama_sampler_init_top_p(top_p, 1),
        llama_cpp.llama_sampler_init_min_p(min_p, 1),
    ):
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    data = (llama_cpp.llama_token_data * len(logits))(*[(i, logit, 0) for i, logit in enumerate(logits)])
    candidates = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
    llama_cpp.llama_sampler_apply(chain, ctypes.byref(candidates))
    kept = {candidates.data[i].id for i in range(candidates.size)}
    llama_cpp.llama_sampler_free(chain)
    return kept


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5},
        {"top_p": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"typical_p": 0.4},
        {"top_k": 12, "typical_p": 0.9, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_truncation_keeps_what_llama_cpp_keeps(options):
    logits = np.random.default_rng(3).normal(0, 2, 400).astype(np.float32)
    assert set(draws(logits, 1000, temperature=1000, **options)) == kept_by_llama_cpp(logits, **options)


@pytest.mark.parametrize("size", [3, 500, 49152, 50257])
def test_likeliest_equals_a_full_sort(size):
    logits = np.random.default_rng(size).normal(size=size).astype(np.float32)
    logits[-1] = 9
    assert likeliest(logits, 40).tolist() == np.argsort(-logits)[:40].tolist()


def test_a_forbidden_token_is_never_a_candidate():
    logits = np.full(50000, -np.inf, np.float32)
    logits[[7, 49999]] = 0, 1
    assert likeliest(logits, 40).tolist() == [49999, 7]


def test_a_draw_depends_only_on_the_seed_and_the_position():
    flat = np.zeros(1000)
    assert pick(flat, [1, 2, 3], 1, seed=5) == pick(flat, [9, 9, 9, 9, 9], 3, seed=5)
    assert len({pick(flat, [0] * length, seed=seed) for length in (1, 2) for seed in (0, 1)}) == 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"repeat_penalty": 1.2}, 2),
        ({"repeat_penalty": 1.2, "repeat_last_n": 2}, 0),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, 0),
        ({"presence_penalty": -0.15}, 1),
        ({"presence_penalty": -0.07}, 0),
        ({"frequency_penalty": -0.07}, 1),
        ({"logit_bias": {2: 0.3}}, 2),
        ({"logit_bias": {0: -100}}, 1),
        ({"logit_bias": {0: 100}, "banned": [0]}, 1),
    ],
    ids=str,
)
def test_penalties_and_bias(options, expected):
    assert pick([2.0, 1.9, 1.8], history=[0, 1, 1], prompt_length=1, temperature=0, **options) == expected


def test_the_repeat_penalty_pushes_a_negative_logit_down():
    assert pick([-1.0, -1.1], [0], temperature=0, repeat_penalty=1.2) == 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_are_an_error(temperature):
    with pytest.raises(ModelError, match="not numbers"):
        pick([0.0, np.nan], temperature=temperature)
