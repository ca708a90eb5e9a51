"""Images in the scheduler: they are reused by content, are never split, and do not stall decodes."""

from contextlib import closing

import numpy as np
import pytest

from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.core.errors import ModelError
from corral.core.events import Done, Failed
from corral.engine import model_runner
from corral.engine.sampling.logprobs import compute_logprob
from corral.engine.tokens import as_tokens, cut_before, position, shared_length
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.params import ContextSize
from tests import multimodal, tiny
from tests.engine.fake_executor import fake_embeddings, logits_after
from tests.engine.fake_images import FakeImages
from tests.engine.test_reuse_is_exact import TOLERANCE, features, replies, scored
from tests.engine.traffic import Traffic, scarce_resources, text, tight_config

MODELS = [
    ("dense", "plain"),
    ("dense", "whole"),
    ("dense", "stacked"),
    ("window", "whole"),
    ("hybrid", "stacked"),
    ("hybrid-window", "plain"),
]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(model_runner, "_ENCODER_WAIT_SECONDS", 0)


@pytest.fixture(scope="module")
def mrope_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mrope")
    return {
        kind: Model(multimodal.write_mrope_model(folder / f"{kind}.gguf", kind))
        for kind in multimodal.MROPE_KINDS
    }


def random_embeddings(tokens, grid):
    return np.random.default_rng(-tokens[0]).normal(0, 1, (grid.cells, tiny.WIDTH)).astype(np.float32)


def cold_logprobs(cold, fake_images, tokens):
    """Compute `tokens` from nothing, and return the logprobs after each text token, by its index."""
    cold.truncate_kv(0, 0)
    rows, index, at_position = {}, 0, 0
    while index < len(tokens):
        if image := fake_images.images.get(tokens[index]):
            cold.decode_image(
                0, fake_images.embeddings[tokens[index]], image.grid.at(at_position), causal=image.grid.causal
            )
            index, at_position = index + image.grid.cells, at_position + image.grid.span
        else:
            end = next((at for at in range(index, len(tokens)) if tokens[at] < 0), len(tokens))
            cold.add(0, at_position, tokens[index:end], outputs=end - index)
            logits = cold.decode()
            rows.update(enumerate(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), index))
            index, at_position = end, at_position + end - index
    return rows


@pytest.mark.parametrize(("kind", "layout"), MODELS)
def test_replies_match_a_cold_run_on_the_fake(kind, layout, start, vocab):
    for seed, scarce in enumerate([*scarce_resources(kind), "cells"]):
        traffic, _ = start(
            kind, scarce, fake_images=FakeImages(layout, fake_embeddings), **features(3 - seed % 4)
        )
        for choice, prompt, _, tokens in replies(traffic.play(seed, actions=30)):
            for length, entry in scored(choice, prompt):
                assert entry == compute_logprob(
                    logits_after(tokens[:length], vocab.size), tokens[length], 2, vocab
                )
        assert traffic.fake_images.encoded


@pytest.mark.parametrize(("kind", "layout"), MODELS)
def test_replies_match_a_cold_run_through_the_library(kind, layout, loaded, mrope_models):
    model = (mrope_models if layout == "stacked" else loaded)[kind]
    for seed, scarce in enumerate(scarce_resources(kind)):
        config, fake_images = tight_config(kind, scarce), FakeImages(layout, random_embeddings)
        shape = context_size_of(config, threads=1)
        with (
            closing(Context(model, shape)) as context,
            closing(Context(model, ContextSize(256, 1, 128, 128, 1))) as cold,
        ):
            traffic = Traffic(context, config, model.vocab, fake_images=fake_images, **features(3 - seed % 4))
            for choice, prompt, _, tokens in replies(traffic.play(seed, actions=30)):
                expected = cold_logprobs(cold, fake_images, tokens)
                for length, entry in scored(choice, prompt):
                    assert entry.logprob == pytest.approx(expected[length - 1][entry.token], abs=TOLERANCE)
        assert fake_images.encoded


@pytest.mark.parametrize(("kind", "layout"), MODELS)
@pytest.mark.parametrize("evicted", [False, True])
def test_another_question_about_an_image_computes_only_the_question(kind, layout, evicted, start):
    fake_images = FakeImages(layout, fake_embeddings)
    traffic, _ = start(kind, fake_images=fake_images, ram_bytes=2**22)
    shown = text(10) + fake_images.tokens[3]
    traffic.ask(shown + text(9, seed=1))
    if evicted:
        traffic.evict()
    assert traffic.ask(shown + text(9, seed=2)).usage.cached_tokens == len(shown)
    assert fake_images.encoded == 1


def test_requests_that_arrive_together_encode_their_image_once(start):
    fake_images = FakeImages("plain", fake_embeddings)
    traffic, _ = start(fake_images=fake_images)
    for seed in range(3):
        traffic.submit(fake_images.tokens[3] + text(5, seed), max_tokens=1)
    traffic.drain()
    assert fake_images.encoded == 1


def test_a_cancel_inside_an_image_keeps_only_the_text_before_it(start):
    fake_images = FakeImages("stacked", fake_embeddings)
    traffic, executor = start(fake_images=fake_images)
    prompt = text(10) + fake_images.tokens[3] + text(5)
    request_id = traffic.submit(prompt)
    while executor.num_computed_tokens <= 10:
        traffic.step()
    traffic.core.cancel(request_id)
    assert traffic.ask(prompt).usage.cached_tokens == 10


def test_the_image_of_a_cancelled_request_is_not_encoded(start):
    fake_images = FakeImages("plain", fake_embeddings)
    traffic, _ = start(fake_images=fake_images)
    request_id = traffic.submit(fake_images.tokens[0] + text(5))
    traffic.step()
    traffic.core.cancel(request_id)
    traffic.ask(text(5), max_tokens=10)
    assert not fake_images.encoded


def test_images_whose_hashes_begin_alike_share_nothing():
    first, second = FakeImages("stacked", fake_embeddings).tokens[1:3]
    tokens = as_tokens([7, *first, 8])
    assert shared_length(tokens, as_tokens([7, first[0], *second[1:], 8])) == 1
    assert [cut_before(tokens, length) for length in (1, 2, 18, 19)] == [1, 1, 1, 19]
    assert position(tokens, 19) == 1 + 6


@pytest.mark.parametrize("layout", ["plain", "whole"])
def test_a_decode_gets_a_token_in_every_step_beside_an_image(layout, start):
    fake_images = FakeImages(layout, fake_embeddings, delay_steps=10)
    traffic, _ = start(fake_images=fake_images)
    decoding = traffic.submit(text(3), max_tokens=100, ignore_eos=True, logprobs=0)
    traffic.step()
    with_image = traffic.submit(
        text(2, seed=1) + fake_images.tokens[3] + fake_images.tokens[1] + text(2), max_tokens=1
    )
    while not any(isinstance(event, Done) for event in traffic.events[with_image]):
        before = len(traffic.events[decoding])
        traffic.step()
        assert len(traffic.events[decoding]) == before + 1


def test_an_image_that_cannot_be_encoded_fails_only_its_own_request(start):
    fake_images = FakeImages("plain", lambda *_: ModelError("No memory."))
    traffic, _ = start(fake_images=fake_images)
    decoding = traffic.submit(text(3), max_tokens=30, ignore_eos=True)
    with_image = traffic.submit(fake_images.tokens[0] + text(2))
    last = {}
    while traffic.core.busy:
        fake_images.tick()
        last.update(traffic.core.step())
    assert isinstance(last[decoding], Done)
    assert isinstance(last[with_image], Failed)
    assert last[with_image].message == "No memory."
