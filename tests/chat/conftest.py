"""Vocabularies without weights, for tests of the chat grammars and parsers."""

from functools import cache

import gguf
import llama_cpp
import pytest

from corral.llama import library
from corral.llama.vocab import LlamaVocab
from tests import tiny
from tests.chat.replies import TAGS


def load_vocab(path):
    library.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    return LlamaVocab(llama_cpp.llama_model_get_vocab(model), composes=False)


def write_vocab(folder, tags):
    """Write and load a vocabulary with these tags as control tokens. Some ordinary tokens span parts of a call."""
    kinds = gguf.TokenType
    spanning = ['{"', '":', '",', '"}', "}}", '"}}', ">\n", '">', "},", "[{", "{}", "]}", "\n\n", '▁{"', "</"]
    tokens = dict.fromkeys(["<unk>"], kinds.UNKNOWN) | dict.fromkeys([*tiny.CONTROLS, *tags], kinds.CONTROL)
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= dict.fromkeys([*tiny.WORDS, *spanning], kinds.NORMAL)
    writer = gguf.GGUFWriter(path := folder / "vocab.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([float(len(token)) for token in tokens])
    writer.add_eos_token_id(tiny.IM_END)
    writer.add_add_space_prefix(False)
    tiny.finish(writer)
    return load_vocab(path)


@pytest.fixture(scope="session")
def plain_tag_vocab(tmp_path_factory):
    """A vocabulary in which a tag takes several tokens, unless SentencePiece would read a space into it."""
    return write_vocab(tmp_path_factory.mktemp("vocab"), [tag for tag in TAGS if "▁" in tag])


@pytest.fixture(scope="session")
def control_tag_vocab(tmp_path_factory):
    """A vocabulary in which each tag is a control token."""
    return write_vocab(tmp_path_factory.mktemp("vocab"), TAGS)


@pytest.fixture(scope="session")
def real_vocab(upstream):
    """A function that loads one of the real vocabularies in llama.cpp's source, by its name."""
    return cache(lambda name: load_vocab(upstream / f"ggml-vocab-{name}.gguf"))
