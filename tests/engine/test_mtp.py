"""A head for multi-token prediction drafts what it would from a cold start, and never changes a reply."""

from functools import cache

import numpy as np
import pytest

from corral.engine.spec_decode import mtp
from tests import tiny
from tests.engine import mtp_traffic
from tests.engine.fake_images import FakeImages
from tests.engine.mtp_reference import ReferenceHead
from tests.engine.mtp_traffic import NOISY, assert_replies_equal_those_without_a_head
from tests.engine.test_reuse_is_exact import TOLERANCE
from tests.engine.traffic import text


@pytest.fixture(scope="module")
def with_head(placement, tmp_path_factory):
    """A function from an architecture to a tiny model and the model that holds its head."""
    return cache(lambda arch: mtp_traffic.load(tmp_path_factory.mktemp(arch), arch, placement))


@pytest.fixture
def start(with_head):
    return lambda arch, **changes: mtp_traffic.start(*with_head(arch), **changes)


@pytest.mark.parametrize("arch", ["glm4moe", "gemma4"])
def test_replies_equal_those_without_a_head(arch, with_head):
    assert_replies_equal_those_without_a_head(*with_head(arch))


def test_drafts_equal_the_reference_whatever_is_forked_preempted_or_restored(with_head):
    model, head = with_head("qwen35")
    reference, drafts = ReferenceHead(model.path), assert_replies_equal_those_without_a_head(model, head)
    assert max(len(draft) for _, draft, _ in drafts) > 1
    for tokens, draft, logits in drafts:
        np.testing.assert_allclose(logits[:2], reference.logits(tokens, draft[:2]), atol=TOLERANCE)
    # The comparison notices one wrong token, far back.
    assert abs(logits - reference.logits([tiny.IM_END, *tokens[1:]], draft)).max() > TOLERANCE


@pytest.mark.parametrize("arch", ["glm4moe", "nemotron_h_moe", "gemma4"])
def test_a_conversation_that_was_offloaded_drafts_as_one_that_is_new(start, arch):
    (traffic, context), (cold_traffic, cold) = start(arch), start(arch)
    reply = traffic.ask(text(50), max_tokens=1, **NOISY)
    traffic.evict()
    prompt = [*text(50), reply.choices[0].logprobs[0].token, *text(5, seed=1)]
    assert traffic.ask(prompt, max_tokens=4, **NOISY).usage.cached_tokens == 50
    cold_traffic.ask(prompt, max_tokens=4, **NOISY)
    np.testing.assert_allclose(context.drafts[0][2], cold.drafts[0][2], atol=TOLERANCE)


def test_a_head_drafts_after_a_context_shift(start):
    traffic, context = start("deepseek2", context_shift=True)
    traffic.ask(text(90))
    reply = traffic.ask(text(90)[:5] + text(90)[20:] + text(3, seed=1), max_tokens=12, **NOISY)
    assert reply.usage.cached_tokens == 75
    assert context.drafts and reply.usage.accepted_tokens > 0


@pytest.mark.parametrize(("arch", "layout"), [("qwen35", "stacked"), ("nemotron_h_moe", "plain")])
def test_a_head_drafts_after_an_image(start, arch, layout):
    images = FakeImages(layout, lambda tokens, _: np.ones((len(tokens), 256), np.float32))
    traffic, context = start(arch, fake_images=images)
    reply = traffic.ask(text(10) + images.tokens[1] + text(5), max_tokens=12, **NOISY)
    assert context.drafts and reply.usage.accepted_tokens > 0


def test_a_broken_head_is_set_aside(start, monkeypatch, caplog):
    traffic, context = start("glm4moe")
    logits = context._head.logits
    monkeypatch.setattr(context._head, "logits", lambda rows: logits(rows) * np.nan)
    assert traffic.ask(text(10), max_tokens=8, **NOISY).usage.completion_tokens == 8
    assert "set aside" in caplog.text and not context.is_following


def test_a_head_that_is_never_right_rests_ever_longer(start, monkeypatch):
    monkeypatch.setattr(mtp, "_FIRST_REST_STEPS", 40)
    traffic, context = start("glm4moe")
    rests = [0]
    for seed in range(4):
        traffic.submit(text(3, seed), temperature=0, max_tokens=100, ignore_eos=True, repeat_penalty=2)
        while traffic.core.busy:
            traffic.step()
            if not context.is_following:
                rests[-1] += 1
            elif rests[-1]:
                rests.append(0)
    assert rests[0] >= 40 and rests[1] >= 80
    assert len(context.drafts) <= 16 * (len(rests) + 1)


def test_a_head_that_does_not_pay_stops_following_until_it_does(start, monkeypatch):
    monkeypatch.setattr(mtp, "_IDLE_STEPS", 20)
    traffic, context = start("glm4moe")
    with monkeypatch.context() as slow:
        slow.setattr(mtp.MTPDrafter, "step_seconds", lambda *_: 100)
        traffic.ask(text(10), max_tokens=30, **NOISY)
    assert not (context.is_following or context.drafts)
    assert traffic.ask(text(10, seed=1), max_tokens=30, **NOISY).usage.accepted_tokens > 5
    assert context.is_following and context.drafts
