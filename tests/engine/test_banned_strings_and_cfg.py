"""Banned strings, which rewind a sequence, and classifier-free guidance (CFG), which adds a second one."""

from contextlib import closing

import numpy as np
import pytest

from corral import ContextOverflowError, InvalidRequestError, Options
from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.core.events import Delta, Done, Failed
from corral.engine.sampling import Sampler
from corral.engine.sampling.banned_strings import BannedPhrases, BannedStrings, SampledToken
from corral.engine.tokens import as_tokens
from corral.llama.context import Context
from corral.llama.params import ContextSize
from tests import tiny
from tests.engine.fake_executor import logits_after
from tests.engine.traffic import Traffic, scarce_resources, text, tight_config

PROMPT = text(30)
LETTERS = {tiny.TOKENS.index(letter): 30 for letter in "abAB"} | {tiny.TOKENS.index("x"): 22}
SAMPLED = {"seed": 1, "temperature": 2, "min_p": 0, "logit_bias": LETTERS, "ignore_eos": True}
BANNED = ["aaa", "BAB", "abba"]


def by_definition(logits_of, vocab, count, options):
    """Generate the expected text. On a phrase, rewind to its first unsent token, and forbid that token there."""
    sampler, reply, tried = Sampler(Options(**options), options["seed"], 0, vocab.ends), [], {}
    phrases, sent = [phrase.lower() for phrase in options["banned_strings"]], 0
    while len(reply) < count:
        logits = logits_of(reply)
        logits[tried.get(tuple(reply), [])] = -np.inf
        reply.append(sampler.sample(logits, as_tokens(PROMPT + reply), len(PROMPT)))
        ends = [
            b"".join(map(vocab.piece, reply[at:])).decode("latin-1").lower() for at in range(len(reply) + 1)
        ]
        if starts := [at for at, end in enumerate(ends) if end in phrases]:
            start = max(*starts, sent)
            tried.setdefault(tuple(reply[:start]), []).append(reply[start])
            del reply[start:]
        else:
            sent = max(
                sent, min(at for at, end in enumerate(ends) if any(p.startswith(end) for p in phrases))
            )
    assert not any(phrase in vocab.decode(reply).lower() for phrase in phrases)
    return vocab.decode(reply)


def guided(logits_of, negative, scale):
    return lambda reply: (base := logits_of(negative + reply)) + scale * (logits_of(PROMPT + reply) - base)


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("extra", [{}, {"mirostat": 2, "mirostat_tau": 1.5}], ids=["plain", "mirostat"])
def test_a_ban_rewinds_to_where_the_phrase_began(start, vocab, kind, drafts, extra):
    traffic, _ = start(kind, drafts=drafts)
    options = SAMPLED | extra | {"banned_strings": BANNED}
    expected = by_definition(lambda reply: logits_after(PROMPT + reply, vocab.size), vocab, 60, options)
    reply = traffic.ask(PROMPT, max_tokens=60, logprobs=0, **options)
    assert reply.text == expected == "".join(entry.text for entry in reply.choices[0].logprobs)
    assert reply.usage.completion_tokens == 60
    assert "aaa" in traffic.ask(PROMPT, max_tokens=60, **SAMPLED).text.lower()


@pytest.mark.parametrize(
    ("kind", "scarce"), [(kind, scarce) for kind in tiny.KINDS for scarce in scarce_resources(kind)]
)
def test_guided_replies_finish_and_agree_whatever_runs_short(start, vocab, kind, scarce):
    traffic, _ = start(kind, scarce, drafts=True)
    negative = "no" * 30
    options = SAMPLED | {"negative_prompt": negative, "guidance_scale": 2, "banned_strings": BANNED}
    asked = [traffic.submit(PROMPT, max_tokens=12, n=2, **options) for _ in range(2)]
    traffic.submit(text(50, 1), max_tokens=20)
    traffic.drain()
    logits_of = guided(
        lambda tokens: logits_after(tokens, vocab.size), [vocab.bos, *vocab.encode(negative)], 2
    )
    assert {traffic.reply(one).text for one in asked} == {by_definition(logits_of, vocab, 12, options)}


@pytest.mark.parametrize("formulas", ["llama.cpp", "koboldcpp"])
def test_guidance_and_bans_through_the_library(loaded, kind, formulas):
    model, config = loaded[kind], tight_config(kind, None)
    vocab, shape = (
        model.vocab,
        context_size_of(config, threads=1),
    )
    options = SAMPLED | {"banned_strings": BANNED, "formulas": formulas, "repeat_penalty": 1.05}
    with (
        closing(Context(model, shape)) as context,
        closing(Context(model, ContextSize(256, 1, 128, 128, 1))) as cold,
    ):

        def logits_of(tokens):
            cold.truncate_kv(0, 0)
            cold.add(0, 0, tokens, outputs=1)
            logits = cold.decode()[0].copy()
            return logits if formulas == "koboldcpp" else logits - np.log(np.exp(logits).sum())

        negative = [vocab.bos, *vocab.encode("no")] + (vocab.encode("\n") + PROMPT) * (
            formulas == "koboldcpp"
        )
        expected = by_definition(guided(logits_of, negative, 3), vocab, 16, options)
        traffic = Traffic(context, config, vocab)
        assert (
            traffic.ask(PROMPT, max_tokens=16, negative_prompt="no", guidance_scale=3, **options).text
            == expected
        )
        # This model cannot see as far back as the negative prompt, with the whole prompt after it.
        blind = (kind, formulas) == ("hybrid-window", "koboldcpp")
        assert (traffic.ask(PROMPT, max_tokens=16, **options).text == expected) == blind


def test_a_guided_request_is_scored_constrained_and_cancelled_like_any_other(start):
    traffic, _ = start()
    options = {"negative_prompt": "no", "guidance_scale": 2, "max_tokens": 20}
    reply = traffic.ask(PROMPT, regex="red[ab]{3}green[ab]", **options)
    assert (reply.text[:3], reply.text[6:-1], reply.finish_reason) == ("red", "green", "stop")
    scored = traffic.ask(PROMPT, n=2, prompt_logprobs=0, **options)
    assert [len(choice.prompt_logprobs) for choice in scored.choices] == [len(PROMPT)] * 2
    request = traffic.submit(PROMPT, **options)
    traffic.step()
    traffic.core.cancel(request)
    assert not (traffic.core.scheduler.running or traffic.core.scheduler.waiting)


def test_a_negative_prompt_must_leave_room_and_cannot_be_deterministic(start):
    traffic, _ = start()
    with pytest.raises(ContextOverflowError, match="the negative prompt has 201 tokens"):
        traffic.submit(PROMPT, negative_prompt="x" * 200, guidance_scale=2)
    with pytest.raises(InvalidRequestError, match=r"negative_prompt .* deterministic"):
        traffic.submit(PROMPT, negative_prompt="x", guidance_scale=2, deterministic=True)
    reply = traffic.ask(PROMPT, negative_prompt="x" * 110, guidance_scale=2, max_tokens=50)
    assert (reply.usage.completion_tokens, reply.warning) == (
        9,
        "The reply was cut: it filled the context of 120 tokens.",
    )


def test_a_ban_takes_the_constraint_back_too(start):
    traffic, _ = start()
    asked = {
        "choices": ["xyz one", "xyw two", "other"],
        "max_tokens": 20,
        "logit_bias": {tiny.TOKENS.index("x"): 50},
    }
    assert traffic.ask(PROMPT, **asked).text.startswith("xy")
    assert traffic.ask(PROMPT, banned_strings=["xyz one", "XYW TWO"], **asked).text == "other"


def test_bans_that_leave_nothing_fail_by_name(start):
    traffic, _ = start()
    traffic.submit(PROMPT, choices=["abc"], banned_strings=["abc"])
    (failure,) = [event for _ in range(50) if traffic.core.busy for _, event in traffic.core.step()]
    assert isinstance(failure, Failed)
    assert "banned_strings" in failure.message


def test_a_fault_in_processing_one_reply_fails_only_its_request(start, monkeypatch):
    traffic, _ = start()
    monkeypatch.setattr(BannedStrings, "hold", lambda *_: 1 / 0)
    faulty = traffic.submit(PROMPT, banned_strings=["abc"])
    sound = traffic.submit(PROMPT, max_tokens=5)
    last = dict(event for _ in range(50) if traffic.core.busy for event in traffic.core.step())
    assert (last[faulty].error, type(last[sound])) == ("WorkerError", Done)


def test_only_what_may_start_a_phrase_is_held_back(start):
    traffic, _ = start()
    request = traffic.submit(PROMPT, regex="xabyab", banned_strings=["abc"])
    traffic.drain()
    assert [event.text for event in traffic.events[request] if isinstance(event, Delta)] == ["x", "aby", "ab"]


def test_a_short_word_bans_each_token_that_holds_it_but_no_control_token(vocab):
    def banned(*texts):
        return {tiny.TOKENS[token] for token in BannedPhrases(texts, vocab).tokens}

    assert banned("ee") == {"ee", "een"}
    assert banned("d") == {"d", "D", "red", "<0x44>", "<0x64>"}
    assert banned("<|im_end|>", "green") == {"<|im_end|>"}


def test_a_phrase_is_found_across_the_bytes_of_its_characters(vocab):
    bans, released = BannedStrings(BannedPhrases(["éß"], vocab)), b""
    for byte in "xéyÉs".encode():
        assert not bans.hold(SampledToken(bytes([byte]), byte, None))
        released += b"".join(sampled.piece for sampled in bans.release())
    assert (released.decode(), bans.hold(SampledToken(b"S", 0, None))) == ("xéy", 4)
