"""Images in the planner: reused by content, never cut, and no hindrance to the streams beside them."""

from contextlib import closing

import numpy as np
import pytest

from corral.core.errors import ModelError
from corral.core.events import Done, Failed
from corral.engine import model_runner
from corral.engine.sampling.logprobs import score
from corral.engine.tokens import as_tokens, cut_before, position, shared_length
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.params import ContextSize
from tests import seeing, tiny
from tests.engine.fake_images import Album
from tests.engine.fake_memory import fake_embeddings, logits_after
from tests.engine.test_reuse_is_exact import TOLERANCE, features, replies, scored
from tests.engine.traffic import Traffic, shortages, text, tight_limits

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
        kind: Model(seeing.write_mrope_model(folder / f"{kind}.gguf", kind)) for kind in seeing.MROPE_KINDS
    }


def random_embeddings(tokens, grid):
    return np.random.default_rng(-tokens[0]).normal(0, 1, (grid.cells, tiny.WIDTH)).astype(np.float32)


def cold_logprobs(cold, album, tokens):
    """By the index of each token that is text."""
    cold.truncate_kv(0, 0)
    rows, index, place = {}, 0, 0
    while index < len(tokens):
        if image := album.images.get(tokens[index]):
            cold.decode_image(
                0, album.embeddings[tokens[index]], image.grid.at(place), causal=image.grid.causal
            )
            index, place = index + image.grid.cells, place + image.grid.span
        else:
            end = next((at for at in range(index, len(tokens)) if tokens[at] < 0), len(tokens))
            cold.add(0, place, tokens[index:end], outputs=end - index)
            logits = cold.decode()
            rows.update(enumerate(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), index))
            index, place = end, place + end - index
    return rows


@pytest.mark.parametrize(("kind", "layout"), MODELS)
def test_replies_are_a_cold_runs_on_the_fake(kind, layout, start, vocab):
    for seed, scarce in enumerate([*shortages(kind), "cells"]):
        traffic, _ = start(kind, scarce, album=Album(layout, fake_embeddings), **features(3 - seed % 4))
        for choice, prompt, _, tokens in replies(traffic.play(seed, actions=30)):
            for length, entry in scored(choice, prompt):
                assert entry == score(logits_after(tokens[:length], vocab.size), tokens[length], 2, vocab)
        assert traffic.album.encoded


@pytest.mark.parametrize(("kind", "layout"), MODELS)
def test_replies_are_a_cold_runs_through_the_library(kind, layout, loaded, mrope_models):
    model = (mrope_models if layout == "stacked" else loaded)[kind]
    for seed, scarce in enumerate(shortages(kind)):
        config, album = tight_limits(kind, scarce), Album(layout, random_embeddings)
        shape = ContextSize(
            config.cells, config.sequence_ids, config.token_budget, config.max_outputs, threads=1
        )
        with (
            closing(Context(model, shape)) as context,
            closing(Context(model, ContextSize(256, 1, 128, 128, 1))) as cold,
        ):
            traffic = Traffic(context, config, model.vocab, album=album, **features(3 - seed % 4))
            for choice, prompt, _, tokens in replies(traffic.play(seed, actions=30)):
                expected = cold_logprobs(cold, album, tokens)
                for length, entry in scored(choice, prompt):
                    assert entry.logprob == pytest.approx(expected[length - 1][entry.token], abs=TOLERANCE)
        assert album.encoded


@pytest.mark.parametrize(("kind", "layout"), MODELS)
@pytest.mark.parametrize("evicted", [False, True])
def test_another_question_about_an_image_computes_only_the_question(kind, layout, evicted, start):
    album = Album(layout, fake_embeddings)
    traffic, _ = start(kind, album=album, ram_bytes=2**22)
    shown = text(10) + album.tokens[3]
    traffic.ask(shown + text(9, seed=1))
    if evicted:
        traffic.evict()
    assert traffic.ask(shown + text(9, seed=2)).usage.cached_tokens == len(shown)
    assert album.encoded == 1


def test_requests_that_arrive_together_encode_their_image_once(start):
    album = Album("plain", fake_embeddings)
    traffic, _ = start(album=album)
    for seed in range(3):
        traffic.submit(album.tokens[3] + text(5, seed), max_tokens=1)
    traffic.drain()
    assert album.encoded == 1


def test_a_cancel_inside_an_image_keeps_only_the_text_before_it(start):
    album = Album("stacked", fake_embeddings)
    traffic, memory = start(album=album)
    prompt = text(10) + album.tokens[3] + text(5)
    request_id = traffic.submit(prompt)
    while memory.num_computed_tokens <= 10:
        traffic.step()
    traffic.core.cancel(request_id)
    assert traffic.ask(prompt).usage.cached_tokens == 10


def test_the_image_of_a_cancelled_request_is_not_encoded(start):
    album = Album("plain", fake_embeddings)
    traffic, _ = start(album=album)
    request_id = traffic.submit(album.tokens[0] + text(5))
    traffic.step()
    traffic.core.cancel(request_id)
    traffic.ask(text(5), max_tokens=10)
    assert not album.encoded


def test_images_whose_hashes_begin_alike_share_nothing():
    first, second = Album("stacked", fake_embeddings).tokens[1:3]
    tokens = as_tokens([7, *first, 8])
    assert shared_length(tokens, as_tokens([7, first[0], *second[1:], 8])) == 1
    assert [cut_before(tokens, length) for length in (1, 2, 18, 19)] == [1, 1, 1, 19]
    assert position(tokens, 19) == 1 + 6


@pytest.mark.parametrize("layout", ["plain", "whole"])
def test_a_stream_gets_a_token_in_every_step_beside_an_image(layout, start):
    album = Album(layout, fake_embeddings, delay_steps=10)
    traffic, _ = start(album=album)
    stream = traffic.submit(text(3), max_tokens=100, ignore_eos=True, logprobs=0)
    traffic.step()
    seer = traffic.submit(text(2, seed=1) + album.tokens[3] + album.tokens[1] + text(2), max_tokens=1)
    while not any(isinstance(event, Done) for event in traffic.events[seer]):
        before = len(traffic.events[stream])
        traffic.step()
        assert len(traffic.events[stream]) == before + 1


def test_an_image_that_cannot_be_encoded_fails_only_its_own_request(start):
    album = Album("plain", lambda *_: ModelError("No memory."))
    traffic, _ = start(album=album)
    stream = traffic.submit(text(3), max_tokens=30, ignore_eos=True)
    seer = traffic.submit(album.tokens[0] + text(2))
    last = {}
    while traffic.core.busy:
        album.tick()
        last.update(traffic.core.step())
    assert isinstance(last[stream], Done)
    assert isinstance(last[seer], Failed)
    assert last[seer].message == "No memory."
