"""Fairness between tenants: one tenant's flood of requests starves no other tenant."""

import random
from collections import Counter

import numpy as np
import pytest

from corral.engine.pooling import PoolingCore, PoolingInput, PoolingRequest
from tests.engine.traffic import text

GREEDY = {"temperature": 0, "ignore_eos": True}
SCARCE = ["cells", "slots", None]


def steps_until_answered(traffic, request, flood=lambda: None):
    for steps in range(600):
        if traffic.requests[request] in [done.request for done in traffic.answered]:
            return steps
        flood()
        traffic.step()
    raise AssertionError("starved")


def flooding(traffic, tenant, **options):
    """Return a function that refills the queue with a tenant's requests."""

    def flood():
        while len(traffic.core.scheduler.waiting) < 6:
            traffic.submit(text(8, len(traffic.requests)), tenant, **GREEDY | {"max_tokens": 20} | options)

    return flood


@pytest.mark.parametrize("scarce", ["cells", None])
def test_a_newcomer_starts_at_once_beside_a_flood_of_long_replies(start, kind, scarce):
    traffic, _ = start(kind, scarce)
    flood = [traffic.submit(text(4, seed), "a", max_tokens=40, **GREEDY) for seed in range(12)]
    for _ in range(10):
        traffic.step()
    request = traffic.submit(text(20, 99), "b", max_tokens=3, **GREEDY)
    assert steps_until_answered(traffic, request) <= 6
    traffic.drain()
    assert [traffic.reply(i).usage.completion_tokens for i in flood] == [40] * 12


def test_a_newcomer_that_waits_only_for_an_offload_preempts_nobody(start, kind):
    traffic, _ = start(kind, ram_bytes=2**20)
    for seed in range(3):
        traffic.ask(text(90, seed), max_tokens=1, **GREEDY)
    for seed in range(5):
        traffic.submit(text(4, 10 + seed), "a", max_tokens=20, **GREEDY)
    traffic.step()
    newcomers = [traffic.submit(text(4, 20 + seed), "b", max_tokens=2, **GREEDY) for seed in range(2)]
    assert steps_until_answered(traffic, newcomers[-1]) <= 4
    assert traffic.core.scheduler.num_preemptions == 0


def test_tenants_alternate_when_one_request_runs_at_a_time(start):
    traffic, _ = start(changes={"parallel": 1})
    for seed, tenant in enumerate("aaaabbc"):
        traffic.submit(text(4, seed), tenant, max_tokens=2, **GREEDY)
    traffic.drain()
    assert "".join(done.request.tenant for done in traffic.answered) == "abcabaa"


def test_one_tenants_requests_start_in_order_and_never_preempt_each_other(start):
    traffic, _ = start(changes={"parallel": 4})
    ids = [traffic.submit(text(4, seed), "a", max_tokens=5, **GREEDY) for seed in range(12)]
    traffic.drain()
    assert [done.request for done in traffic.answered] == [traffic.requests[i] for i in ids]
    assert traffic.core.scheduler.num_preemptions == 0


@pytest.mark.parametrize("scarce", SCARCE)
@pytest.mark.parametrize("theirs", [{}, {"deterministic": True}, {"n": 12}])
@pytest.mark.parametrize(
    "own", [{}, {"deterministic": True}, {"negative_prompt": "b", "guidance_scale": 2}], ids=str
)
def test_every_kind_of_request_gets_through_an_endless_flood(start, scarce, theirs, own):
    traffic, _ = start("dense", scarce)
    flood = flooding(traffic, "a", **theirs)
    flood()
    traffic.step()
    request = traffic.submit(text(70, 1000), "b", max_tokens=10, **GREEDY, **own)
    assert steps_until_answered(traffic, request, flood) < 300


def test_deterministic_requests_that_were_set_aside_take_turns_with_the_queue(start):
    traffic, _ = start()
    traffic.submit(text(4), "a", max_tokens=2, **GREEDY)
    for seed in range(50):
        traffic.submit(text(4, seed), "a", max_tokens=2, deterministic=True, **GREEDY)
    for _ in range(5):
        traffic.step()
    assert steps_until_answered(traffic, traffic.submit(text(4), "b", max_tokens=2, **GREEDY)) <= 4


@pytest.mark.parametrize("seed", range(6))
def test_under_random_floods_no_tenant_waits_while_another_is_far_ahead(start, seed):
    traffic, _ = start()
    scheduler, rng, contested = traffic.core.scheduler, random.Random(seed), False
    for _ in range(60):
        tenant = rng.choices("abc", [6, 2, 1])[0]
        for _ in range(rng.choice([0, 0, 1, 3])):
            traffic.submit(text(6, rng.random()), tenant, max_tokens=rng.choice([2, 9, 30]), **GREEDY)
        oldest = scheduler.running[:1]
        scheduler.admit()
        assert scheduler.running[: len(oldest)] == oldest
        running = Counter(sequence.tenant for sequence in scheduler.running)
        for tenant in {sequence.tenant for sequence in scheduler.waiting}:
            assert max(running.values()) <= running[tenant] + 2
            contested = contested or len(running) > 1
        if traffic.core.busy:
            traffic.step()
    traffic.drain()
    assert (len(traffic.answered), contested) == (len(traffic.requests), True)


def test_a_text_to_embed_waits_for_one_of_another_tenants_however_many_requests_it_has():
    pooling_core = PoolingCore(lambda inputs: [np.ones(2) for _ in inputs], token_budget=256, max_inputs=2)
    for request, tenant in enumerate("a" * 20 + "b"):
        pooling_core.start(request, PoolingRequest([PoolingInput([1])], tenant=tenant))
    assert {request for request, _ in pooling_core.step()} == {0, 20}
