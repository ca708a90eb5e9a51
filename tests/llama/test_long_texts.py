"""A long text is tokenized in pieces, and gets the tokens that it would get whole."""

import itertools
import random

import pytest

from corral.core.vocab import NameFinder
from corral.llama.model import Model
from tests.chat.conftest import load_vocab


def random_text(vocab, seed):
    rng = random.Random(seed)
    names = sorted(map(vocab.name, vocab.controls | vocab.user_defined), key=lambda name: (len(name), name))
    names = names[:12] + rng.sample(names, min(len(names), 12))
    plain = [" ", "  ", "\n", "\t", "word", " the", "é", "<", "|>", "12", *(name[:-1] for name in names[-3:])]
    return "".join(rng.choice(rng.choice([names, plain, plain])) for _ in range(600))


def assert_splitting_changes_nothing(vocab, monkeypatch):
    cases = [
        (random_text(vocab, seed), {"add_special": adds, "parse_special": parses})
        for seed, adds, parses in itertools.product(range(2), (False, True), (False, True))
    ]
    whole = [vocab.encode(text, **how) for text, how in cases]
    with monkeypatch.context() as patch:
        patch.setattr("corral.llama.vocab._LONG_CHARACTERS", 0)
        patch.setattr("corral.llama.vocab._PIECE_CHARACTERS", 1)
        patch.setattr("corral.llama.vocab._PART_CHARACTERS", 1)
        assert vocab._breaks_after_words
        assert [vocab.encode(text, **how) for text, how in cases] == whole
        assert len([*vocab._splitter(True).pieces(cases[0][0])]) > 20


@pytest.mark.parametrize("name", ["qwen2", "gemma-4"])
def test_with_byte_pairs(upstream, name, monkeypatch):
    assert_splitting_changes_nothing(load_vocab(upstream / f"ggml-vocab-{name}.gguf"), monkeypatch)


def test_names_are_found_a_window_at_a_time_as_in_one_search(monkeypatch):
    monkeypatch.setattr("corral.core.vocab._WINDOW_CHARACTERS", 3)
    finder, rng = NameFinder(["ab", "aba", "babbab", "bb"]), random.Random(0)
    for length in range(200):
        text = "".join(rng.choices("abc", [4, 4, 1], k=length))
        assert finder.split(text) == finder.pattern.split(text)


def test_a_run_without_words_is_cut_anywhere_and_loses_nothing(dense, upstream, monkeypatch):
    monkeypatch.setattr("corral.llama.vocab._LONG_CHARACTERS", 0)
    monkeypatch.setattr("corral.llama.vocab._PART_CHARACTERS", 2)
    monkeypatch.setattr("corral.llama.vocab._LONGEST_PART_CHARACTERS", 5)
    model, text = Model(dense), "".join(random.Random(0).choices("a/1 \n\t.語", k=2000))
    for vocab in (model.vocab, load_vocab(upstream / "ggml-vocab-qwen2.gguf")):
        assert vocab.decode(vocab.encode(text)) == text


def test_with_sentence_and_word_pieces(dense, embedder, monkeypatch):
    for path in (dense, embedder):
        model = Model(path)
        assert_splitting_changes_nothing(model.vocab, monkeypatch)
