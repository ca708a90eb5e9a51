"""The sampler chain: each sampler by its definition, and against llama.cpp's own where it has one."""

import ctypes
from collections import Counter

import llama_cpp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral import InvalidRequestError, ModelError, Options
from corral.config.options import USUAL_ORDER
from corral.engine.output.parser import OutputParser
from corral.engine.sampling import Sampler
from corral.engine.sampling.banned_strings import BannedPhrases, BannedStrings
from corral.engine.sampling.filters import Candidates, likeliest
from corral.engine.sampling.logits_processors import SequenceBreakers
from corral.engine.sampling.sampler import ReplyMasks, build_chain
from corral.engine.tokens import as_tokens, image_tokens
from tests import tiny

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
PROBABILITIES = np.array([0.50, 0.25, 0.12, 0.07, 0.04, 0.02])
LOGITS = np.random.default_rng(3).normal(0, 2, len(tiny.TOKENS)).astype(np.float32)


def pick(logits, history=(), prompt_length=0, seed=0, banned=(), **options):
    sampler = Sampler(Options(**OFF | options), seed, 0, banned)
    return sampler.sample(np.array(logits, np.float32), as_tokens(history), prompt_length)


def draws(logits, count, **options):
    sampler = Sampler(Options(**OFF | options), 1, 0, ())
    history = as_tokens()
    for _ in range(count):
        history.append(sampler.sample(np.array(logits, np.float32), history, 0))
    return Counter(history)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_draws_follow_the_tempered_distribution(temperature):
    counts = draws(np.log(PROBABILITIES), 8000, temperature=temperature)
    expected = PROBABILITIES ** (1 / temperature)
    assert [counts[token] / 8000 for token in range(6)] == pytest.approx(expected / expected.sum(), abs=0.02)


def through_llama_cpp(logits, *samplers, history=()):
    """Return the logits that llama.cpp's samplers leave, by token."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for sampler in samplers:
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    for token in history:
        llama_cpp.llama_sampler_accept(chain, token)
    data = (llama_cpp.llama_token_data * len(logits))(*[(i, logit, 0) for i, logit in enumerate(logits)])
    candidates = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
    llama_cpp.llama_sampler_apply(chain, ctypes.byref(candidates))
    left = {entry.id: entry.logit for entry in candidates.data[: candidates.size] if entry.logit > -np.inf}
    llama_cpp.llama_sampler_free(chain)
    return left


def kept_by_llama_cpp(logits, top_k=0, typical_p=1.0, top_p=1.0, min_p=0.0):
    return set(
        through_llama_cpp(
            logits,
            llama_cpp.llama_sampler_init_top_k(top_k),
            llama_cpp.llama_sampler_init_typical(typical_p, 1),
            llama_cpp.llama_sampler_init_top_p(top_p, 1),
            llama_cpp.llama_sampler_init_min_p(min_p, 1),
        )
    )


@pytest.fixture
def left(monkeypatch):
    """A function that returns the scores that reach the final draw, by token."""

    def left(logits, history=(), breakers=None, **options):
        found = {}

        def record(candidates, scores):
            found.update(zip(candidates.ids.tolist(), scores.tolist(), strict=True))
            return 0

        with monkeypatch.context() as patch:
            patch.setattr(Candidates, "draw", record)
            sampler = Sampler(Options(**OFF | options), 0, 0, (), breakers=breakers)
            sampler.sample(np.array(logits, np.float32), as_tokens(history), len(history))
        return found

    return left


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
    assert likeliest(logits, 40).tolist() == sorted(np.argsort(-logits)[:40])


def test_a_forbidden_token_is_never_a_candidate():
    logits = np.full(50000, -np.inf, np.float32)
    logits[[7, 49999]] = 0, 1
    assert likeliest(logits, 40).tolist() == [7, 49999]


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


def test_the_chain_has_masks_then_bias_then_the_samplers_in_the_requested_order(vocab):
    masks = ReplyMasks(OutputParser(), vocab.ends, BannedStrings(BannedPhrases(["abc"], vocab)))
    options = Options(min_tokens=1, logit_bias={1: 1}, rep_pen=1.1, dry_multiplier=1, samplers="tdxke")
    names = [getattr(step, "__name__", type(step).__name__) for step in build_chain(options, (), None, masks)]
    assert names == [
        "ParserMask",
        "MinTokens",
        "BannedStrings",
        "LogitBias",
        "temperature",
        "Dry",
        "top_k",
        "Penalties",
    ]
    assert build_chain(Options(temperature=0), (), None, None) == []


def test_a_draft_token_gets_the_bias_but_not_the_replys_masks():
    options = Options(temperature=0, min_tokens=1, logit_bias={1: 5})
    sampler = Sampler(options, 0, 0, (), masks=ReplyMasks(OutputParser(), [1], None))
    assert sampler.sample_draft(np.float32([1, 0, 0]), as_tokens(), 0) == 1
    assert sampler.sample(np.float32([1, 0, 0]), as_tokens(), 0) == 0


def test_the_repeat_penalty_pushes_a_negative_logit_down():
    assert pick([-1.0, -1.1], [0], temperature=0, repeat_penalty=1.2) == 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_are_an_error(temperature):
    with pytest.raises(ModelError, match="not numbers"):
        pick([0.0, np.nan], temperature=temperature)


@pytest.mark.parametrize("name", ["top_p", "typical_p"])
@pytest.mark.parametrize("share", [1e-9, 0.3, 0.9, 0.99])
@pytest.mark.parametrize("spread", [0.3, 5])
def test_a_cut_of_many_candidates_keeps_what_llama_cpp_keeps(left, name, share, spread):
    logits = np.random.default_rng(0).normal(0, spread, 2000).astype(np.float32)
    assert set(left(logits, **{name: share})) == kept_by_llama_cpp(logits, **{name: share})


@pytest.mark.parametrize("temperature", [0, 1])
def test_forbidding_every_token_is_the_requests_fault(temperature):
    with pytest.raises(InvalidRequestError, match="custom_token_bans"):
        pick([0.0, -np.inf], temperature=temperature, custom_token_bans=[0])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"tfs": 0.9}, 2),
        ({"tfs": 0.97}, 3),
        ({"tfs": 0.1}, 1),
        ({"tfs": 0.9, "formulas": "koboldai"}, 3),
        ({"tfz": 0}, 6),
        ({"top_a": 0.3}, 3),
        ({"top_a": 9}, 1),
    ],
    ids=str,
)
def test_tail_free_and_top_a(left, options, count):
    assert list(left(np.log(PROBABILITIES), **options)) == list(range(count))


@pytest.mark.parametrize(
    ("options", "samplers"),
    [
        ({"top_n_sigma": 1.5}, [("top_n_sigma", 1.5)]),
        ({"xtc_probability": 1, "xtc_threshold": 0.03}, [("xtc", 1, 0.03, 1, 0)]),
        (
            {"top_k": 20, "dynatemp_range": 0.6, "dynatemp_exponent": 2},
            [("top_k", 20), ("temp_ext", 1, 0.6, 2)],
        ),
        ({"temperature": 0, "dynatemp_range": 2}, [("temp_ext", 0, 2, 1)]),
        (
            {
                "samplers": "tkesm",
                "temperature": 2,
                "top_k": 30,
                "repeat_penalty": 1.5,
                "nsigma": 3,
                "min_p": 0.1,
            },
            [
                ("temp", 2),
                ("top_k", 30),
                ("penalties", len(LOGITS), 64, 1.5, 0, 0),
                ("top_n_sigma", 3),
                ("min_p", 0.1, 1),
            ],
        ),
        (
            {"sampler_order": [5, 2], "temperature": 3, "top_p": 0.5, "top_k": 2},
            [("temp", 3), ("top_p", 0.5, 1)],
        ),
        (
            {"mirostat": 2, "mirostat_tau": 3, "temperature": 0.7, "top_k": 2},
            [("temp", 0.7), ("mirostat_v2", 0, 3, 0.1)],
        ),
        ({"mirostat": 1, "mirostat_tau": 3}, [("mirostat", len(LOGITS), 0, 3, 0.1, 100)]),
        (
            {"mirostat": 1, "mirostat_tau": 5, "temperature": 2},
            [("temp", 2), ("mirostat", len(LOGITS), 0, 5, 0.1, 100)],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_samplers_leave_what_llama_cpps_leave(left, options, samplers):
    history = np.argsort(-LOGITS)[:9:2].tolist()
    chain = [getattr(llama_cpp, f"llama_sampler_init_{name}")(*values) for name, *values in samplers]
    expected = through_llama_cpp(LOGITS, *chain, history=history)
    assert left(LOGITS, history, **options) == pytest.approx(expected, abs=1e-4)
    assert len(expected) > 1


def test_adaptive_p_has_llama_cpps_peak(left):
    expected = through_llama_cpp(np.log(PROBABILITIES), llama_cpp.llama_sampler_init_adaptive_p(0.2, 0.9, 0))
    ours = left(np.log(PROBABILITIES), adaptive_target=0.2)
    assert {token: score + 5 for token, score in ours.items()} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("allowed", "last_n"), [(2, 200), (1, 30), (0, 9), (4, 200)])
def test_dry_penalizes_as_llama_cpp_does(left, vocab, allowed, last_n):
    rng, texts, penalized = np.random.default_rng(0), [b"c", b"ba"], 0
    breakers = SequenceBreakers(map(bytes.decode, texts), vocab)
    options = {
        "dry_multiplier": 0.8,
        "dry_base": 1.3,
        "dry_allowed_length": allowed,
        "dry_penalty_last_n": last_n,
    }
    for _ in range(40):
        history = vocab.encode("".join(rng.choice(["a", "xyz", "b", "c", "xyzab"], 40)))
        dry = llama_cpp.llama_sampler_init_dry(
            vocab._handle, *options.values(), (ctypes.c_char_p * 2)(*texts), 2
        )
        expected = through_llama_cpp(LOGITS, dry, history=history)
        assert left(LOGITS, history, breakers, **options) == pytest.approx(expected, rel=1e-4, abs=1e-4)
        penalized += expected != pytest.approx(dict(enumerate(LOGITS)))
    assert penalized > 3


@pytest.mark.parametrize(("formulas", "acts"), [("llama.cpp", False), ("koboldcpp", True)])
def test_a_dry_range_of_zero_is_off_in_llama_cpp_and_everything_in_koboldcpp(left, vocab, formulas, acts):
    history, options = vocab.encode("xyzxyzxy"), {"dry_penalty_last_n": 0, "formulas": formulas}
    plain, dry = (left(LOGITS, history, dry_multiplier=multiplier, **options) for multiplier in (0, 5))
    assert (dry != plain) == acts


def test_xtc_acts_as_often_as_asked():
    counts = draws(np.log(PROBABILITIES), 3000, xtc_probability=0.4, xtc_threshold=0.2)
    assert counts[0] / 3000 == pytest.approx(0.6 * 0.5, abs=0.03)


@pytest.mark.parametrize(("curve", "expected"), [(1, [3, 2.5, 1]), (2, [3, 2.5, 0])])
def test_smoothing_follows_temperature(left, curve, expected):
    scores = left([6, 4, 2], temperature=2, smoothing_factor=0.5, smoothing_curve=curve)
    assert list(scores.values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rep_pen_slope": 0.5}, [1, -1.1, 1 / 1.1, 2]),
        ({"rep_pen_slope": 3}, [1, -1.2, 1 / 1.2, 2]),
        ({"presence_penalty": 1}, [1, -1.2, 1 / 1.2, 2]),
        ({"presence_penalty": 1, "formulas": "koboldcpp"}, [1, -2.2, 1 / 1.2 - 1, 1]),
        ({"rep_pen_range": 0, "formulas": "koboldcpp"}, [1, -1, 1, 2]),
        ({"rep_pen_range": 0, "rep_pen_slope": 0, "formulas": "koboldai"}, [1 / 1.2, -1.2, 1 / 1.2, 2]),
        ({"rep_pen_slope": 1, "formulas": "koboldai"}, [1, -1, 1 / (1 + 0.2 / 3), 2]),
        ({"rep_pen_slope": 4, "formulas": "koboldai"}, [1, -1, 1 / (1 + 0.2 / 6), 2]),
    ],
    ids=str,
)
def test_the_repeat_penaltys_range_and_slope(left, options, expected):
    scores = left([1, -1, 1, 2.4], [0, 1, 2, 3, 3], **{"rep_pen": 1.2, "rep_pen_range": 4} | options)
    assert [scores[token] for token in range(4)] == pytest.approx(expected)


def test_the_cells_of_an_image_are_not_penalized(left):
    image = image_tokens(b"a", 3, 3)
    scores = left([1, 1, 1], [*image, 0, *image, 0, *image], repeat_penalty=2, dry_multiplier=1)
    assert scores == {0: 0.5, 1: 1, 2: 1}


ZIPF = -1.1 * np.log(np.arange(1, 301))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [2, 4])
def test_mirostat_holds_the_surprise_at_tau(monkeypatch, version, tau):
    surprises, draw = [], Candidates.draw

    def record(candidates, scores):
        surprises.append(-candidates.logprobs()[index := draw(candidates, scores)] / np.log(2))
        return index

    monkeypatch.setattr(Candidates, "draw", record)
    draws(ZIPF, 600, mirostat=version, mirostat_tau=tau)
    assert np.mean(surprises[100:]) == pytest.approx(tau, abs=0.1)


@pytest.mark.parametrize("target", [0.1, 0.35])
def test_adaptive_p_holds_the_probability_near_its_target(target):
    picked = list(draws(np.log(PROBABILITIES), 600, adaptive_target=target).elements())
    assert PROBABILITIES[picked].mean() == pytest.approx(target, abs=0.03)


@pytest.mark.parametrize("options", [{"mirostat": 1}, {"mirostat": 2}, {"adaptive_target": 0.1}], ids=str)
def test_drafts_and_rewinds_leave_no_trace_in_a_sampler(options):
    steady, upset = (Sampler(Options(**OFF | options, mirostat_eta=1), 1, 0, ()) for _ in range(2))
    tokens = as_tokens()
    for _ in range(60):
        for ahead in range(3):
            upset.sample_draft(np.float32(ZIPF * 4), tokens + as_tokens([0] * ahead), 0)
        token = upset.sample(np.float32(ZIPF), tokens, 0)
        assert token == steady.sample(np.float32(ZIPF), tokens, 0)
        tokens.append(token)


EXTREMES = dict.fromkeys(
    ["tfs", "typical_p", "top_p", "min_p", "xtc_probability", "xtc_threshold"], (0, 1e-9, 1)
)
EXTREMES |= dict.fromkeys(["temperature", "top_a", "top_n_sigma"], (0, 1e-300, 1e300))
EXTREMES |= dict.fromkeys(
    ["dynatemp_range", "dynatemp_exponent", "smoothing_factor", "smoothing_curve"], (0, 100)
)
EXTREMES |= dict.fromkeys(
    ["mirostat_tau", "mirostat_eta", "dry_multiplier", "dry_base", "repeat_slope"], (0, 100)
)
EXTREMES |= {
    "mirostat": (1, 2),
    "adaptive_target": (1e-9, 1),
    "repeat_penalty": (0.01, 100),
    "top_k": (1, 10**30),
}
EXTREMES |= {
    "repeat_last_n": (-1, 0, 1, 10**30),
    "dry_penalty_last_n": (1, 10**30),
    "logit_bias": ({1: 1e300},),
}


@pytest.mark.filterwarnings("error")
@settings(max_examples=150)
@given(
    st.fixed_dictionaries(
        {"samplers": st.permutations(USUAL_ORDER), "formulas": st.sampled_from(["llama.cpp", "koboldai"])},
        optional={name: st.sampled_from(values) for name, values in EXTREMES.items()},
    ),
    st.sampled_from([[0.0] * 4, [50, -50, 0, -np.inf], [-np.inf, 1, -np.inf, -np.inf]]),
)
def test_any_mix_of_extreme_values_picks_an_allowed_token(options, logits):
    sampler, tokens = Sampler(Options(**OFF | options), 0, 0, ()), as_tokens([1] * 70)
    for _ in range(3):
        tokens.append(sampler.sample(np.array(logits, np.float32), tokens, 70))
        assert logits[tokens[-1]] > -np.inf
