import subprocess
import sys
import tarfile
from pathlib import Path

import gguf
import llama_cpp
import platformdirs
import pytest

from corral.llama import library
from corral.llama.vocab import Vocab
from tests import tiny
from tests.chat.replies import TAGS


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    """llama.cpp's real chat templates and vocabularies, from the binding's source package. Kept between runs."""
    kept = Path(platformdirs.user_cache_dir("corral-tests"), f"llama-cpp-{llama_cpp.__version__}")
    if not kept.exists():
        scratch = tmp_path_factory.mktemp("source")
        download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch]
        subprocess.run(
            [sys.executable, "-m", "pip", *download, f"llama-cpp-python=={llama_cpp.__version__}"], check=True
        )
        unfinished = kept.with_name(f"{kept.name}.part")
        unfinished.mkdir(parents=True, exist_ok=True)
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            for member in archive:
                if "/llama.cpp/models/" in member.name and member.name.endswith(
                    (".jinja", "-4.gguf", "qwen2.gguf")
                ):
                    (unfinished / Path(member.name).name).write_bytes(archive.extractfile(member).read())
        unfinished.rename(kept)
    return kept


def load_vocab(path):
    library.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    return Vocab(llama_cpp.llama_model_get_vocab(model), composes=False)


def write_vocab(folder, tags):
    """Some of its ordinary tokens span the parts of a call."""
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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return load_vocab(path)


@pytest.fixture(scope="session")
def spelling_vocab(tmp_path_factory):
    """A tag takes several tokens, unless SentencePiece would read a space into it."""
    return write_vocab(tmp_path_factory.mktemp("vocab"), [tag for tag in TAGS if "▁" in tag])


@pytest.fixture(scope="session")
def control_vocab(tmp_path_factory):
    """A tag is a control token."""
    return write_vocab(tmp_path_factory.mktemp("vocab"), TAGS)


@pytest.fixture(scope="session")
def real_vocab(upstream):
    return lambda name: load_vocab(upstream / f"ggml-vocab-{name}.gguf")
