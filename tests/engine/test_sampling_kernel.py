"""The native sampling kernel picks what the NumPy sampler picks, and both keep the released sampler's seeded draws."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from corral import InvalidRequestError, ModelError, Options
from corral.core.sampling import Cuts, Noise, RowParams
from corral.engine import core
from corral.engine.sampling import Sampler
from corral.engine.sampling.logprobs import as_logprob, compute_logprob
from corral.engine.tokens import as_tokens
from corral.llama import native
from corral.llama.sampling import NativeSampling
from tests.engine.test_sampling import OFF
from tests.engine.traffic import text


@pytest.fixture(scope="module", params=native.instruction_sets())
def kernel(request):
    return NativeSampling.if_built(threads=3, instruction_set=request.param)


def random_row(rng, size):
    """Return logits that may be flat or peaked, and may have ties and forbidden tokens."""
    logits = rng.normal(rng.choice([-30, 0, 30]), rng.choice([0.1, 2, 6]), size).astype(np.float32)
    logits[1:][rng.random(size - 1) < rng.choice([0, 0.5])] = -np.inf
    return logits.round() if rng.random() < 0.2 else logits


def random_options(rng, size):
    choices = {
        "temperature": [0, 1e-30, 0.6, 1, 50],
        "top_k": [0, 0, 1, 5, 40, 3000, 10**30],
        "top_p": [0, 0.31, 0.93, 1, 1],
        "min_p": [0, 0, 0.05, 1],
        "repeat_penalty": [1, 1.3],
        "frequency_penalty": [0, -0.7],
        "dry_multiplier": [0, 2],
        "logit_bias": [{}, {size - 1: 4.5}],
        "logprobs": [None, 0, 5],
    }
    return Options(**{name: values[rng.integers(len(values))] for name, values in choices.items()})


@pytest.mark.parametrize("size", [1, 3, 37, 1000, 50257])
def test_a_batch_of_mixed_rows_gets_the_numpy_samplers_picks(kernel, size):
    rng, params, rows, expected = np.random.default_rng(size), [], [], []
    for seed in range(80):
        options, logits = random_options(rng, size), random_row(rng, size)
        tokens = as_tokens(rng.choice(np.argsort(-logits)[:4], 12).tolist())
        reference = Sampler(options, seed, 0, ())
        assert Sampler(options, seed, 0, (), kernel=kernel).kernel
        allowed = rng.random(size + 7) < rng.choice([0.01, 0.5, 0.99])
        allowed[0] = True
        bits = np.packbits(allowed, bitorder="little").tobytes() if seed % 3 == 0 else None
        params.append(replace(reference.prepare(tokens, 4), allowed=bits))
        rows.append(logits)
        expected.append(reference.pick(params[-1], logits.copy(), tokens, 4).token)
    assert [pick.token for pick in kernel(params, rows)] == expected


@pytest.mark.parametrize("alternatives", [0, 3, 100])
def test_logprobs_are_the_models_own_and_leave_the_row_alone(kernel, vocab, alternatives):
    logits = np.random.default_rng(0).normal(0, 3, vocab.size).astype(np.float32)
    logits[60:] = -np.inf
    sampler = Sampler(Options(logprobs=alternatives, logit_bias={7: 50}), 0, 0, (), kernel=kernel)
    row = logits.copy()
    pick = sampler.pick(sampler.prepare(as_tokens(), 0), row, as_tokens(), 0)
    ours, expected = (
        as_logprob(pick.token, pick.scores, vocab),
        compute_logprob(logits, 7, alternatives, vocab),
    )
    assert (row == logits).all()
    for one, other in zip((ours, *ours.top), (expected, *expected.top), strict=True):
        assert (one.token, one.rank, one.logprob) == (
            other.token,
            other.rank,
            pytest.approx(other.logprob, abs=1e-5),
        )


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0}, {"top_k": 4}, {"top_p": 0.5}, {"logprobs": 1}], ids=str
)
@pytest.mark.parametrize("at", [0, 500, 4999])
def test_a_row_without_a_usable_token_is_an_error(kernel, options, at):
    sampler, logits = Sampler(Options(**OFF | options), 0, 0, (), kernel=kernel), np.zeros(5000, np.float32)
    for broken in (np.nan, np.inf):
        logits[at] = broken
        with pytest.raises(ModelError, match="not numbers"):
            sampler.sample(logits, as_tokens(), 0)
    with pytest.raises(InvalidRequestError, match="forbidden"):
        sampler.sample(np.full(5000, -np.inf, np.float32), as_tokens(), 0)


@pytest.mark.parametrize("row", [np.zeros(8), np.zeros(8, np.float32)[::2]], ids=["float64", "strided"])
def test_a_row_that_the_kernel_would_misread_is_refused(kernel, row):
    with pytest.raises((ValueError, TypeError)):
        kernel([RowParams(Cuts(), Noise(0, 1), None, [], None)], [row])


# The sum of the first 100 tokens that the first release drew. Its sampler sorted the candidates.
RELEASED_DRAWS = [
    ({}, 298786),
    ({"top_k": 40, "top_p": 0.9, "min_p": 0.05}, 317395),
    ({"top_p": 0.6, "temperature": 2}, 321531),
    ({"min_p": 0.02, "repeat_penalty": 1.5}, 265810),
    ({"typical_p": 0.5}, 308451),
    ({"tfs": 0.99}, 318612),
    ({"top_a": 0.2}, 317395),
    ({"mirostat": 1}, 308930),
    ({"mirostat": 2}, 308625),
    ({"adaptive_target": 0.01}, 248138),
    ({"xtc_probability": 1, "xtc_threshold": 0.02}, 300249),
    ({"dynatemp_range": 0.5}, 297207),
    ({"smoothing_factor": 0.05}, 253039),
    ({"top_n_sigma": 1}, 317395),
]


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_seed_draws_what_it_always_has(has_kernel):
    logits = np.random.RandomState(0).normal(0, 3, 5000).astype(np.float32)
    kernel = NativeSampling.if_built(threads=1) if has_kernel else None
    for options, expected in RELEASED_DRAWS:
        sampler, tokens = Sampler(Options(**OFF | options), 7, 0, (), kernel=kernel), as_tokens()
        for _ in range(100):
            tokens.append(sampler.sample(logits.copy(), tokens, 0))
        assert sum(tokens) == expected, options


def test_a_steps_rows_share_a_call_and_late_text_changes_no_reply(start, monkeypatch):
    monkeypatch.setattr(core, "_QUICK_LAUNCH_SECONDS", math.inf)
    kernel, batch_sizes, late, replies = NativeSampling.if_built(threads=1), [], [], []

    def counting_kernel(params, rows):
        batch_sizes.append(len(rows))
        return kernel(params, rows)

    def send_text(events):
        late.extend(events)
        for request_id, event in events:
            traffic.events[request_id].append(event)

    for is_fast in (False, True):
        traffic, _ = start(drafts=is_fast)
        if is_fast:
            traffic.kernel, traffic.core.send_text = counting_kernel, send_text
        predictions = [reply.text for reply in replies] or [None] * 3
        asked = [
            traffic.submit(text(4 + seed), seed=seed, max_tokens=12, regex="[a-z]{99}", prediction=prediction)
            for seed, prediction in enumerate(predictions)
        ]
        traffic.drain()
        replies += map(traffic.reply, asked)
    assert [reply.text for reply in replies[3:]] == [reply.text for reply in replies[:3]]
    assert (max(batch_sizes), sum(batch_sizes)) == (3, 36)
    assert late
