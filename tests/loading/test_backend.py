import numpy as np
import pytest

from corral.core.model_info import AdapterFacts
from corral.core.requests import Embed, Tokenize
from tests import tiny
from tests.loading.steps import steps


def test_the_facts_name_adapters_and_special_tokens(load, loras):
    facts = load(lora=loras[0], lora_scale=0.5).facts
    assert facts.adapters == (AdapterFacts(str(loras[0]), 0.5),)
    assert (facts.bos, facts.eos, facts.sees, facts.infills) == ("<s>", "<|im_end|>", False, False)


def test_tokens_come_with_their_pieces_and_control_text_may_stay_text(load):
    backend = load()
    parsed = backend.prepare(Tokenize("red<|im_end|>", with_pieces=True))[0]
    assert (parsed.tokens[-1], parsed.pieces) == (tiny.IM_END, (b"red", b"<|im_end|>"))
    assert tiny.IM_END not in backend.prepare(Tokenize("<|im_end|>", parse_special=False))[0].tokens


def test_an_embedding_may_keep_its_length(load):
    backend = load(embeddings=True)
    unit, raw = (
        np.frombuffer(steps(backend, Embed(["red"], 8, normalize=normalize))[0][0][1].values, np.float32)
        for normalize in (True, False)
    )
    assert np.linalg.norm(raw) != pytest.approx(1)
    assert unit == pytest.approx(raw / np.linalg.norm(raw))
