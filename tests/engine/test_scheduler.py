"""Prefix reuse, continuous batching and preemption in the scheduler, measured in tokens computed."""

import random

import pytest

from corral.engine.sched.chunked_prefill import ChunkedPrefillPolicy
from corral.engine.sequence import Sequence
from corral.engine.tokens import as_tokens
from tests import tiny
from tests.engine.fake_executor import logits_after
from tests.engine.traffic import text

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_a_prefix_is_computed_once_for_requests_that_arrive_together(start, kind):
    traffic, executor = start(kind)
    ids = [traffic.submit(text(70) + [tiny.FIRST_WORD + i] * 5, max_tokens=1, **GREEDY) for i in range(6)]
    traffic.drain()
    assert executor.num_computed_tokens == 70 + 6 * 5
    assert [traffic.reply(i).usage.cached_tokens for i in ids] == [0] + [70] * 5


def test_choices_share_all_of_a_short_prompt_but_its_last_token(start, kind):
    traffic, executor = start(kind)
    request = traffic.submit(text(9), max_tokens=1, n=3, **GREEDY)
    traffic.drain()
    assert executor.num_computed_tokens == 8 + 3
    assert traffic.reply(request).usage.prompt_tokens == 9


def test_the_next_turn_computes_only_what_is_new(start, kind):
    traffic, _ = start(kind)
    first = traffic.submit(text(50), max_tokens=10, logprobs=0, **GREEDY)
    traffic.drain()
    said = [entry.token for entry in traffic.reply(first).choices[0].logprobs]
    second = traffic.submit(text(50) + said + text(7), max_tokens=1, **GREEDY)
    traffic.drain()
    assert traffic.reply(second).usage.cached_tokens == 59


def test_an_edited_message_resumes_after_the_one_before_it(start, kind):
    traffic, _ = start(kind, changes={"checkpoint_interval": 1000})
    system = [*text(40), tiny.IM_END]
    for edit in range(2):
        request = traffic.submit(system + [tiny.FIRST_WORD + edit] * 30, max_tokens=1, **GREEDY)
        traffic.drain()
    assert traffic.reply(request).usage.cached_tokens == len(system)


def test_a_fork_that_had_no_checkpoint_gets_one(start):
    traffic, _ = start("hybrid", changes={"checkpoint_interval": 1000})
    reused = []
    for edit in range(3):
        request = traffic.submit(text(40) + [tiny.FIRST_WORD + edit] * 30, max_tokens=1, **GREEDY)
        traffic.drain()
        reused.append(traffic.reply(request).usage.cached_tokens)
    assert reused == [0, 0, 40]


def test_tenants_share_nothing(start):
    traffic, _ = start()
    ids = [traffic.submit(text(40), tenant, max_tokens=1, **GREEDY) for tenant in ("a", "b", "a")]
    traffic.drain()
    assert [traffic.reply(i).usage.cached_tokens for i in ids] == [0, 0, 39]


def test_a_decode_gets_a_token_in_every_step_of_a_long_prefill(start):
    traffic, executor = start()
    traffic.submit(text(3), max_tokens=50, **GREEDY)
    traffic.step()
    traffic.submit(text(100, seed=1), max_tokens=1, **GREEDY)
    traffic.drain()
    shared = [step for step in executor.steps if len(step) == 2]
    assert shared == executor.steps[1 : 1 + len(shared)]
    assert (sum(map(sum, shared)), len(shared) > 4) == (100 + len(shared), True)


def test_a_short_prefill_overtakes_a_long_one_without_starving_it(start):
    traffic, executor = start()
    traffic.submit(text(100), max_tokens=1, **GREEDY)
    for seed in range(1, 5):
        traffic.submit(text(6, seed), max_tokens=1, **GREEDY)
    traffic.step()
    assert executor.steps == [[6, 4, 10]]


@pytest.mark.parametrize("steps_before", [0, 2, 8], ids=["queued", "prefill", "decode"])
def test_nothing_is_computed_after_a_cancel(start, steps_before):
    traffic, executor = start()
    request = traffic.submit(text(90), max_tokens=20, n=2, **GREEDY)
    for _ in range(steps_before):
        traffic.step()
    traffic.core.cancel(request)
    assert not traffic.core.busy
    traffic.submit(text(5, seed=1), max_tokens=1, **GREEDY)
    traffic.drain()
    assert executor.steps[steps_before:] == [[5]]


def test_a_full_kv_cache_preempts_and_every_reply_is_complete(start, kind):
    traffic, _ = start(kind, "cells")
    ids = [traffic.submit(text(10, seed), max_tokens=100, **GREEDY) for seed in range(4)]
    traffic.drain()
    assert [traffic.reply(i).usage.completion_tokens for i in ids] == [100] * 4
    assert 0 < traffic.core.scheduler.num_preemptions < 20


def test_a_deterministic_request_runs_alone_and_reuses_nothing(start):
    traffic, executor = start()
    traffic.submit(text(30), max_tokens=2, **GREEDY)
    request = traffic.submit(text(30), max_tokens=2, deterministic=True, **GREEDY)
    traffic.submit(text(4, seed=1), max_tokens=1, **GREEDY)
    traffic.drain()
    assert executor.steps == [[20], [10], [1], [20], [10], [1], [4]]
    assert traffic.reply(request).usage.cached_tokens == 0


def test_choices_share_the_scoring_of_their_prompt(start, kind):
    traffic, executor = start(kind)
    first, *others = traffic.ask(text(50), n=3, prompt_logprobs=1, max_tokens=2).choices
    assert [choice.prompt_logprobs for choice in others] == [first.prompt_logprobs] * 2
    assert executor.num_computed_tokens == 49 + 3 * 2


def test_no_more_replies_are_made_at_once_than_the_limit(start):
    traffic, executor = start(changes={"parallel": 2})
    for seed in range(5):
        traffic.submit(text(4, seed), max_tokens=5, ignore_eos=True)
    traffic.drain()
    assert max(map(len, executor.steps)) == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_may_be_rewound_and_may_skip_steps(start, kind, seed, vocab):
    traffic, _ = start(kind, "cells")
    scheduler, rng, checked = traffic.core.scheduler, random.Random(seed), 0
    policy = ChunkedPrefillPolicy(traffic.config, traffic.runner.costs)
    for length in (30, 35, 40):
        scheduler.add(Sequence(as_tokens(text(length))))
    for _ in range(150):
        scheduler.admit()
        batch, sequences = scheduler.schedule(policy.plan_step(scheduler.running))
        for sequence, rows in zip(sequences, traffic.runner.execute(batch), strict=True):
            for row in rows:
                assert (row == logits_after(sequence.tokens, vocab.size)).all()
                sequence.prefill_done, checked = True, checked + 1
        for sequence in scheduler.running:
            if rng.random() < 0.1 or len(sequence.tokens) > 70:
                del sequence.tokens[max(len(sequence.tokens) - rng.randrange(8), 30) :]
                scheduler.rewind(sequence, len(sequence.tokens))
            elif not sequence.num_uncomputed_tokens and rng.random() < 0.7:
                sequence.tokens.extend(text(1, rng.random()))
        scheduler.cache.check()
    assert checked > 150
