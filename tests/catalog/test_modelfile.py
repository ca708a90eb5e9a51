"""`corral create`, with Modelfiles as people save them."""

import shutil

import pytest

from corral.catalog import Catalog
from corral.core.errors import ModelError
from tests.catalog.rendering import render
from tests.cli.driving import invoke

POET = '''# A poet
from ./weights/base.gguf
PARAMETER temperature 1
PARAMETER temperature 0.3  # The last one counts.
  PARAMETER num_ctx 512
PARAMETER stop "User: "
PARAMETER stop 123
PARAMETER stop #
PARAMETER temprature 2
TEMPLATE """[{{ .System }}]
{{ .Prompt }}>{{ .Response }};"""
SYSTEM """A "café" poet.
# Not a comment"""
MESSAGE user Hello # there
MESSAGE assistant "Roses"'''


@pytest.fixture
def create(dense, home, tmp_path, monkeypatch):
    """A function that creates `poet` from a Modelfile's text, and returns the model and the warnings."""
    monkeypatch.setenv("CORRAL_HOME", str(home))
    (tmp_path / "weights").mkdir()
    shutil.copy(dense, tmp_path / "weights/base.gguf")

    def create(text, encoding="utf-8", newline="\n"):
        (tmp_path / "Modelfile").write_text(text, encoding, newline=newline)
        warnings = invoke("create", "poet", "-f", tmp_path / "Modelfile")[1]
        return Catalog(home).find("poet"), warnings

    return create


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_modelfile_gives_its_values(create, encoding, newline):
    poet, warnings = create(POET, encoding, newline)
    assert poet.defaults == {"temperature": 0.3, "stop": ("User: ", "123", "#")}
    assert (poet.settings["context"], poet.settings["system_prompt"]) == (
        512,
        'A "café" poet.\n# Not a comment',
    )
    assert "line 9: `temprature` left unused" in warnings
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    assert render(poet.settings["chat_template"], messages) == "[S]\nHello # there>Roses;[]\nQ>"


def test_a_model_keeps_what_its_base_sets(create):
    create(POET)
    poet, _ = create("FROM poet\nPARAMETER top_k 3\n")
    assert (poet.defaults["top_k"], poet.defaults["temperature"], poet.settings["context"]) == (3, 0.3, 512)


def test_what_ollama_show_prints_is_read(create, dense, tmp_path):
    blob = shutil.copy(dense, tmp_path / f"sha256-{'0' * 64}")
    poet, _ = create(f'# FROM x:latest\n\nFROM {blob}\nTEMPLATE {{{{ .Prompt }}}}\nLICENSE """MIT\n"""\n')
    assert (poet.path, poet.kind, poet.settings) == (blob, "chat", {})


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("SYSTEM You are\nvery brief.", r"line 3: `very` is not one of FROM"),
        ('SYSTEM """Open\nPARAMETER top_k 1', "line 2: `SYSTEM` opens a quote"),
        ('PARAMETER stop "a" # why\nPARAMETER stop "b"', "line 2: `stop` has a quote that runs on"),
        ("SYSTEM \u201cHello\u201d", "typographic quote"),
        ("PARAMETER temperature 0,7", "line 2: `temperature` is wrong"),
        ("PARAMETER temperature\n0.7", "line 2: `temperature` has no value"),
        ("PARAMETER temperature=0.7", "has no value"),
        ("MESSAGE robot Hello", "not a role"),
        ("ADAPTER ./none.gguf", "does not exist"),
        ("FROM ./weights/base.gguf", "second time"),
    ],
)
def test_a_mistake_names_its_line(create, lines, cause):
    with pytest.raises(ModelError, match=cause):
        create(f"FROM weights/base.gguf\n{lines}\n")
