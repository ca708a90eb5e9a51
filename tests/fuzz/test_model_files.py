"""Whatever a model's files hold, reading them gives a model or a `ModelError`."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from corral.catalog import Catalog
from corral.catalog.modelfiles import kobold, localai
from corral.catalog.templates import go
from corral.catalog.templates.go import MACROS, GoTemplate
from corral.chat.template import ChatTemplate
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError, ModelError
from tests.catalog.ggufs import write_gguf
from tests.fuzz.texts import fuzzing, soup

OUR_NAMES = [name for kind in (Settings, Options) for names in kind.spellings().values() for name in names]
EDGES = [
    0,
    -1,
    1,
    2**31,
    2**64,
    10**400,
    1e308,
    "",
    ".",
    "..",
    "~",
    "~x",
    "\0",
    "a" * 300,
    "nan",
    "a=b:c",
    "²",
]
VALUES = st.recursive(
    st.sampled_from([*EDGES, "w.gguf", "{}", "{{"])
    | st.none()
    | st.booleans()
    | st.floats()
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def documents(module):
    """Generate model files whose keys are the words in the reader's source, or our settings and options."""
    keys = st.sampled_from(sorted(set(re.findall(r'"(\w+)"', Path(module.__file__).read_text()))))
    keys |= st.sampled_from(OUR_NAMES)
    return st.dictionaries(keys, VALUES | st.dictionaries(keys, VALUES, max_size=2), max_size=3)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("weights") / "w.gguf", **{"tokenizer.chat_template": "own"})
    return path.read_bytes()


def read(weights, name, content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "w.gguf").write_bytes(weights)
        Path(folder, name).write_bytes(content)
        with suppress(ModelError):
            Catalog(Path(folder, "home"), [Path(folder)]).resolve(str(Path(folder, name)))


@fuzzing
@given(st.data())
def test_a_damaged_gguf_header(dense, data):
    content = bytearray(dense.read_bytes())
    # The hyperparameters lie before the vocabulary, and the tensor descriptions after it.
    places = st.integers(4, 700) | st.integers(
        content.index(b"token_embd") - 8, content.index(b"blk.0.attn_k")
    )
    patches = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0" * 8, b"\x08", b"\x09"])
    for at, patch in data.draw(st.lists(st.tuples(places, patches), min_size=1, max_size=3)):
        content[at : at + len(patch)] = patch
    read(b"", "m.gguf", content[: data.draw(st.none() | places)])


@fuzzing
@given(documents(kobold))
def test_any_values_in_a_kcpps_file(weights, keys):
    read(weights, "m.kcpps", json.dumps({"model_param": "w.gguf"} | keys).encode())


@fuzzing
@given(documents(localai))
def test_any_values_in_a_yaml_file(weights, keys):
    read(weights, "m.yaml", yaml.safe_dump({"name": "m", "parameters": {"model": "w.gguf"}} | keys).encode())


YAML_WORDS = [
    "\n",
    "\n  ",
    "- ",
    ": ",
    "? ",
    "&a ",
    "*a",
    "<<",
    "[",
    "]",
    "{",
    "}",
    ",",
    "|",
    "!!int ",
    "---",
]
YAML_WORDS += [
    '"',
    '"\\ud800"',
    '"\\0"',
    "%YAML 1.3",
    "0x",
    "0o9",
    "1e999",
    "9" * 5000,
    "\nthreads: ",
    "\nstop: ",
]


@fuzzing
@given(soup(YAML_WORDS))
def test_any_text_in_a_yaml_file(weights, text):
    read(weights, "m.yaml", f"name: m\nparameters:\n  model: w.gguf\n{text}".encode())


GO_WORDS = [
    "if",
    "else",
    "end",
    "range",
    "with",
    "break",
    "$x",
    "$",
    ":=",
    "=",
    ",",
    "(",
    ")",
    "|",
    ".",
    ".Text",
]
GO_WORDS += [
    ".List",
    "$x.a",
    ".Text.if",
    "1",
    "-1",
    "007",
    "1.",
    "1e999",
    "0x1",
    "9" * 5000,
    "nil",
    "true",
    "'a'",
]
GO_WORDS += [
    '"%s"',
    '"%"',
    '"\\x"',
    '"\\ud800"',
    '"\\U99999999"',
    "`a`",
    "len",
    "index",
    "slice",
    "printf",
    "eq",
]
GO_WORDS += ["not", "and", "json", "print", "lt", "/*", "*/", "-", "define", "template", "block"]


@fuzzing
@given(st.lists(soup(GO_WORDS, " ", most=4), max_size=3), st.booleans())
def test_a_go_template_is_refused_or_becomes_valid_jinja(actions, closed):
    text = "{{ $x := 1 }}" + "".join(
        f"{{{{ {action} }}}}" for action in [*actions, *(["end"] if closed else [])]
    )
    try:
        macro = go.macro("m", GoTemplate(text, "t.tmpl"), ["Text", "List"])
    except ModelError:
        return
    template = ChatTemplate(MACROS + macro + "{{ m(data) }}")
    macro.encode()  # It must reach the worker.
    with suppress(InvalidRequestError):
        template.render([], {"data": {"text": "a", "list": ["b"]}})
