"""Vocabularies without weights, and llama.cpp's chat templates, for tests of prompts, grammars and parsers."""

from functools import cache

import gguf
import llama_cpp
import pytest

from corral.chat.render import RenderedChat, SpecialTokenEscaper
from corral.chat.template import ChatTemplate
from corral.chat.template_caps import TemplateCaps
from corral.client.inputs import conversation
from corral.config.chat import ChatOptions
from corral.core.requests import Chat
from corral.llama import library
from corral.llama.vocab import LlamaVocab
from tests import tiny
from tests.chat.replies import TAGS

# These write speech, or translate. They take no conversation.
NO_CHAT = ("-tts", "translategemma")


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


@pytest.fixture(scope="session")
def all_caps(upstream):
    """The capabilities of each of llama.cpp's templates, by its name."""
    paths = (path for path in upstream.glob("*.jinja") if not any(part in path.name for part in NO_CHAT))
    return {path.stem: TemplateCaps(ChatTemplate(path.read_text(), "<s>", "</s>")) for path in paths}


@pytest.fixture(scope="session")
def render_chat(plain_tag_vocab):
    """A function that renders messages with a template's capabilities and the given chat options."""
    escaper = SpecialTokenEscaper(plain_tag_vocab)

    def render_chat(caps, messages, **options):
        return RenderedChat(
            Chat(conversation(messages), ChatOptions(**options)), caps, escaper, include_tools=True
        )

    return render_chat
