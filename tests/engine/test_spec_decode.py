"""Speculative decoding saves steps where it pays, and never changes a reply."""

import itertools
import random
from dataclasses import replace

import pytest

from corral.engine.spec_decode.draft_model import DraftModel
from corral.engine.spec_decode.ngram import NgramIndex
from corral.engine.structured_output.constraint import Constraint
from corral.engine.tokens import as_tokens
from tests import tiny
from tests.engine.fake_executor import FakeExecutor, logits_after
from tests.engine.traffic import CONTEXT, steady_runner, text, tight_config

LETTERS = dict.fromkeys(range(tiny.FIRST_WORD, tiny.FIRST_WORD + 4), 50)
LONG = {"max_tokens": 80, "logit_bias": LETTERS}
SAMPLED = LONG | {"temperature": 1.5, "seed": 3}


@pytest.mark.parametrize(
    ("corpus", "tail", "expected"),
    [
        ([1, 2, 3, 4], [9], (0, [])),
        ([1, 2, 3, 4], [4], (0, [])),
        ([1, 2, 3, 4, 5, 6], [9, 1, 2], (2, [3, 4, 5])),
        ([1, 2, 3, 9, 2, 4], [1, 2], (2, [3, 9, 2])),
        ([2, 3, 2, 4], [2], (1, [4])),
        ([2, 5, -1, 6, 2, 7, 1], [1, 2], (1, [7, 1])),
        ([1, 2, -1, 3], [1], (1, [2])),
    ],
)
def test_the_longest_and_then_the_latest_match_continues(corpus, tail, expected):
    assert NgramIndex(as_tokens(corpus)).find_continuation(as_tokens(tail), 3) == expected


def test_a_match_is_found_anywhere_in_a_long_corpus_that_grows_and_is_cut():
    rng, corpus = random.Random(0), as_tokens()
    index, found = NgramIndex(corpus), 0
    for _ in range(200):
        corpus.extend(rng.choices(range(1000), k=200))
        del corpus[len(corpus) - rng.randrange(9) :]
        end = rng.randrange(20, len(corpus) - 3)
        matched, following = index.find_continuation(corpus[end - 20 : end], 3)
        found += (matched, following) == (20, corpus[end : end + 3].tolist())
    assert found > 190  # The table forgets an n-gram whose place another takes.


@pytest.mark.parametrize("options", [LONG, SAMPLED], ids=["greedy", "sampled"])
def test_a_recent_output_is_drafted_for_its_own_tenant_only(start, kind, options):
    traffic, executor = start(kind, drafts=True)
    plain = start(kind)[0].ask(text(10), **options)
    steps = []
    for tenant in ("a", "b", "a"):
        before = len(executor.steps)
        assert traffic.ask(text(10), tenant=tenant, **options).text == plain.text
        steps.append(len(executor.steps) - before)
    assert steps[2] < 25 < 40 < min(steps[:2])


def test_a_prediction_is_drafted_past_its_mistakes(start):
    plain = start()[0].ask(text(10), **LONG)
    traffic, executor = start(drafts=True)
    reply = traffic.ask(text(10), prediction=plain.text[:40] + "xyz" + plain.text[42:], **LONG)
    assert reply.text == plain.text
    assert reply.usage.accepted_tokens == 80 - len(executor.steps) > 60


@pytest.mark.parametrize("options", [LONG, SAMPLED], ids=["greedy", "sampled"])
def test_a_draft_model_that_agrees_saves_most_steps(start, vocab, kind, options):
    traffic, executor = start(kind, drafts=True, draft_model=draft_model_on_a_fake(kind, vocab)[0])
    assert traffic.ask(text(30), **options).text == start(kind)[0].ask(text(30), **options).text
    assert len(executor.steps) < 25


def draft_model_on_a_fake(kind, vocab, own_vocab_size=None, **changes):
    config = replace(tight_config(kind, None), **changes)
    runner = steady_runner(executor := FakeExecutor(config, vocab.size), config, step_seconds=0.001)
    return DraftModel(runner, CONTEXT, own_vocab_size or vocab.size, vocab.size), executor


def test_a_draft_model_matches_and_computes_a_prompt_only_once(start, vocab, kind, monkeypatch):
    model, executor = draft_model_on_a_fake(kind, vocab)
    cache, matched = model._scheduler.cache, []
    match = cache.match_prefix
    monkeypatch.setattr(cache, "match_prefix", lambda *arguments: matched.append(1) or match(*arguments))
    usage = start(kind, drafts=True, draft_model=model)[0].ask(text(30), **SAMPLED).usage
    assert usage.accepted_tokens > 50
    assert len(matched) == 1
    assert executor.num_computed_tokens <= 30 + 80


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_random_traffic_drafts_what_the_draft_model_would_from_a_cold_start(start, vocab, kind):
    model, _ = draft_model_on_a_fake(kind, vocab, slots=3, cells=CONTEXT + 40)
    draft, drafted = model.draft, []

    def checked(counts):
        drafts = draft(counts)
        model._scheduler.cache.check()
        for completion, tokens in drafts.items():
            history = completion.sequence.tokens[:]
            for token in tokens:
                logits = logits_after(history, vocab.size)
                assert token == completion.sampler.sample_draft(logits, history, completion.prompt_length)
                history.append(token)
            drafted.append(len(tokens))
            if len(drafted) % 3 == 0:  # Some drafts are wrong, or are cut.
                tokens[len(tokens) // 2 :] = [tiny.FIRST_WORD][: len(tokens)]
        return drafts

    model.draft = checked
    start(kind, drafts=True, draft_model=model)[0].play(seed=2)
    assert sum(drafted) > 50


def test_a_draft_model_gets_no_token_beyond_its_vocabulary(start, vocab):
    model, executor = draft_model_on_a_fake("dense", vocab, own_vocab_size=vocab.size - 1)
    traffic, _ = start(drafts=True, draft_model=model)
    traffic.ask([*text(5), vocab.size - 1, *text(5)], **LONG)
    assert not executor.steps
    traffic.ask(text(10), **LONG)
    assert executor.steps


def test_a_broken_draft_model_is_set_aside(start, vocab, caplog):
    class Broken(FakeExecutor):
        def decode(self):
            return super().decode() * float("nan")

    config = tight_config("dense", None)
    runner = steady_runner(Broken(config, vocab.size), config, step_seconds=0.001)
    traffic, _ = start(drafts=True, draft_model=DraftModel(runner, CONTEXT, vocab.size, vocab.size))
    assert traffic.ask(text(10), **LONG).text == start()[0].ask(text(10), **LONG).text
    assert caplog.text.count("set aside") == 1


def test_drafting_turns_itself_off_where_a_token_costs_a_step(start):
    traffic, executor = start(drafts=True)
    traffic.runner.clock = lambda: executor.num_computed_tokens
    drafted = [traffic.ask(text(10), **LONG).usage.drafted_tokens for _ in range(6)]
    assert drafted[1] > 0 == drafted[-1]


def test_drafting_stops_where_finding_a_draft_takes_longer_than_it_saves(start):
    """With an ambiguous grammar, checking one draft can take as long as forty steps."""
    traffic, _ = start(drafts=True)
    text_of_reply = traffic.ask(text(10), **LONG).text
    traffic.proposer.clock = (ticks := itertools.count(step=40)).__next__
    assert traffic.ask(text(10), **LONG).text == text_of_reply
    assert next(ticks) == 2 * 40  # It looked once.


@pytest.mark.parametrize(("seconds_per_token", "longest"), [(0, range(33, 128)), (40, range(1, 17))])
def test_a_grammar_checks_longer_drafts_only_while_that_is_cheap(
    start, monkeypatch, seconds_per_token, longest
):
    checked, allowed_prefix = [], Constraint.allowed_prefix
    monkeypatch.setattr(
        Constraint,
        "allowed_prefix",
        lambda self, tokens: checked.append(len(tokens)) or allowed_prefix(self, tokens),
    )
    options = LONG | {"regex": "[a-d]{200}", "max_tokens": 120}
    plain = start()[0].ask(text(10), **options)
    traffic, _ = start(drafts=True)
    traffic.proposer.clock = lambda: seconds_per_token * sum(checked)
    assert traffic.ask(text(10), prediction=plain.text, **options).text == plain.text
    assert max(checked) in longest


@pytest.mark.parametrize(("kind", "pays"), [("dense", True), ("hybrid", True), ("recurrent", False)])
def test_drafts_go_beside_a_prefill_if_they_take_no_pass_and_no_checkpoint(start, kind, pays):
    traffic, executor = start(kind, drafts=True, changes={"checkpoint_interval": 1000})
    traffic.ask(text(10), **LONG)
    traffic.submit(text(10), temperature=0, ignore_eos=True, **LONG)
    traffic.step()
    [decode], passes = traffic.core.scheduler.running, executor.passes
    traffic.submit(text(100, seed=1), max_tokens=1)
    checkpoints = set(decode.slot.checkpoints)
    for _ in range(3):
        traffic.step()
    assert (decode.accepted > 0) == pays
    assert executor.passes - passes == (3 if kind == "dense" else 6)
    assert set(decode.slot.checkpoints) == checkpoints


def test_a_hybrid_model_keeps_the_accepted_start_of_a_short_draft(start):
    plain = start("hybrid")[0].ask(text(10), **LONG)
    traffic, executor = start("hybrid", drafts=True, changes={"rollback_tokens": 19})
    usage = traffic.ask(text(10), prediction=plain.text[:40] + "xyz" + plain.text[42:], **LONG).usage
    assert 0 < usage.accepted_tokens < usage.drafted_tokens
    assert executor.num_computed_tokens == 10 + 79 + usage.drafted_tokens - usage.accepted_tokens
    assert traffic.rollbacks


def test_a_deterministic_request_has_no_drafts(start):
    traffic, _ = start(drafts=True)
    replies = [traffic.ask(text(10), deterministic=True, **LONG) for _ in range(2)]
    assert [reply.usage.drafted_tokens for reply in replies] == [0, 0]
