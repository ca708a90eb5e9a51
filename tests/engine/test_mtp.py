"""A head for multi-token prediction drafts what it would from a cold start, and never changes a reply."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.engine.spec_decode import mtp
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.mtp_context import MTPContext
from tests import architectures, tiny
from tests.engine.mtp_reference import ReferenceHead
from tests.engine.test_reuse_is_exact import TOLERANCE, assert_exercised, play_on_library
from tests.engine.traffic import Traffic, text, tight_config

# Under this much noise a random head agrees with a random model often.
NOISY = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1, "logprobs": 0}


class RecordingContext(MTPContext):
    """Records each draft: the tokens before it, its own, and the head's logits for those."""

    def __init__(self, model, size, head):
        super().__init__(model, size, head)
        self.traffic, self.drafts = None, []

    def draft(self, last_tokens, sample):
        running = self.traffic.core.scheduler.running if self.traffic else []
        prompts = {sequence.slot.id: list(sequence.tokens) for sequence in running}
        drafts = {}

        def record(sequence, logits):
            tokens, rows = drafts.setdefault(sequence, ([], []))
            rows.append(logits.copy())
            tokens.append(sample(sequence, logits))
            return tokens[-1]

        super().draft(last_tokens, record)
        self.drafts += [(prompts.get(one), tokens, np.array(rows)) for one, (tokens, rows) in drafts.items()]


@pytest.fixture(scope="module")
def with_head(architecture, placement, tmp_path_factory):
    """A function from an architecture to a tiny model and the model that holds its head."""

    @cache
    def with_head(arch):
        if arch != "gemma4":
            return (Model(architecture(f"{arch}+mtp"), placement=placement, load_mtp=True),) * 2
        model, head = architectures.write_with_side_head(tmp_path_factory.mktemp(arch), arch)
        return Model(model, placement=placement), Model(head, placement=placement, load_mtp=True)

    return with_head


def kind_of(model):
    return "hybrid" if model.is_recurrent else "window" if model.sliding_window else "dense"


@pytest.fixture
def start(with_head):
    """A function that returns a `Traffic` with drafts and offloading, and its context."""

    def start(arch, scarce=None, **changes):
        model, head = with_head(arch)
        config = replace(tight_config(kind_of(model), scarce, model.sliding_window), **changes)
        config = config if model.can_roll_back else replace(config, rollback_tokens=0)
        context = RecordingContext(model, context_size_of(config, threads=1), head)
        context.traffic = Traffic(context, config, model.vocab, drafts=True, ram_bytes=2**28)
        return context.traffic, context

    return start


def crowd(traffic):
    """Restore an offloaded prompt, fork it, and run more than the KV cache holds. Return each choice's tokens."""
    traffic.ask(text(40))
    traffic.evict()
    options = NOISY | {"max_tokens": 30, "ignore_eos": True}
    requests = [
        traffic.submit(text(45), n=2, **options),
        traffic.submit(text(25) + text(20, seed=1), **options),
        traffic.submit(text(10, seed=2), **options),
    ]
    traffic.drain()
    replies = [traffic.reply(request) for request in requests]
    return [[entry.token for entry in choice.logprobs] for reply in replies for choice in reply.choices]


@pytest.mark.parametrize("arch", [*architectures.WITH_MTP_BLOCK, "gemma4"])
def test_replies_equal_those_without_a_head(arch, start, with_head):
    (model, _), (traffic, context) = with_head(arch), start(arch, "cells")
    config = replace(traffic.config, cells=1024, sliding_window_cells=1024)
    plain = Traffic(Context(model, context_size_of(config, threads=1)), config, model.vocab)
    assert crowd(traffic) == crowd(plain)
    assert_exercised([traffic], "cells")
    assert len(context.drafts) > 10


@pytest.mark.parametrize("arch", ["qwen35", "deepseek2"])
def test_logprobs_equal_a_cold_run_under_random_traffic(arch, with_head):
    model, head = with_head(arch)
    assert_exercised(
        [play_on_library(model, kind_of(model), "cells", 3, partial(MTPContext, head=head))], None
    )


def test_drafts_equal_the_reference_whatever_is_forked_preempted_or_restored(start, architecture):
    reference = ReferenceHead(architecture("qwen35+mtp"))
    traffic, context = start("qwen35", "cells")
    crowd(traffic)
    assert len(context.drafts) > 10 and max(len(draft) for _, draft, _ in context.drafts) > 1
    for tokens, draft, logits in context.drafts:
        np.testing.assert_allclose(logits, reference.logits(tokens, draft), atol=TOLERANCE)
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


def test_a_head_that_is_never_right_rests_ever_longer(start, monkeypatch):
    monkeypatch.setattr(mtp, "_FIRST_REST_STEPS", 60)
    traffic, context = start("glm4moe")
    rests = [0]
    for seed in range(7):
        traffic.submit(text(3, seed), temperature=0, max_tokens=100, ignore_eos=True, repeat_penalty=2)
        while traffic.core.busy:
            traffic.step()
            if not context.is_following:
                rests[-1] += 1
            elif rests[-1]:
                rests.append(0)
    assert all(rest >= 60 * 2**index for index, rest in enumerate(rests[:3])) and len(rests) > 2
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
