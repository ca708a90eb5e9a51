"""Names in Ollama's style and parts of names, on the command line."""

import json
from contextlib import nullcontext

import pytest

from corral.catalog import Catalog
from corral.catalog.fit import Capacity
from corral.cli import app, completion
from corral.core.errors import DownloadError, InvalidRequestError, ModelError, ModelNotFoundError
from tests.cli.driving import invoke

REPOSITORY = "unsloth/Qwen3-8B-GGUF"


@pytest.fixture(autouse=True)
def _a_laptop_and_one_repository(hub, home, dense, monkeypatch):
    monkeypatch.setenv("CORRAL_HOME", str(home))
    for module in ("cli.naming", "client.search"):
        monkeypatch.setattr(f"corral.{module}.capacity", lambda: Capacity(8 * 10**9))
    hub.add(REPOSITORY, {"q-Q4_K_M.gguf": 5, "q-Q8_0.gguf": 8.7}, dense.read_bytes())


def test_search_shows_what_fits():
    lines = invoke("search", "qwen3", "8b")[0].splitlines()
    assert lines[2:4] == ["  fits in RAM: Q4_K_M* 5.0 GB", "  too large for this machine: Q8_0 8.7 GB"]
    assert json.loads(invoke("search", "qwen", "--json")[0])[0]["best"]["label"] == "Q4_K_M"


def test_without_a_terminal_or_a_network_the_error_gives_the_commands(hub):
    with pytest.raises(
        ModelNotFoundError, match=r"5.0 GB.*`corral pull --yes qwen3:8b`.*`corral search qwen3 8b`"
    ):
        invoke("pull", "qwen3:8b")
    hub.is_portal = True
    with pytest.raises(DownloadError, match="`corral search qwen3 8b`"):
        invoke("pull", "qwen3:8b")
    assert hub.downloads == []


@pytest.mark.parametrize(("answer", "downloads"), [("\n", 1), ("n\n", 0), ("", 0)])
def test_a_download_needs_the_users_consent(hub, monkeypatch, answer, downloads):
    monkeypatch.setattr("corral.cli.naming.can_ask", lambda: True)
    with nullcontext() if downloads else pytest.raises(ModelNotFoundError, match="Nothing was downloaded"):
        invoke("pull", "qwen3:8b", stdin=answer)
    assert len(hub.downloads) == downloads


def test_a_short_name_works_offline_until_it_is_removed(hub, home):
    invoke("pull", "--yes", "qwen3:8b")
    hub.is_portal = True
    assert Catalog(home).find("Qwen3:8B").name == REPOSITORY
    assert json.loads(invoke("ls", "--json")[0])[0]["short_names"] == ["qwen3:8b"]
    with pytest.raises(InvalidRequestError, match="already has the name"):
        invoke("cp", REPOSITORY, "qwen3:8b")
    invoke("rm", "qwen3:8b")
    assert Catalog(home).list() == []


def test_a_unique_part_of_a_name_is_enough_but_not_to_delete():
    invoke("pull", f"hf.co/{REPOSITORY}")
    invoke("cp", "unsl", "my-qwen")
    assert json.loads(invoke("show", "my", "--json")[0])["name"] == "my-qwen"
    with pytest.raises(ModelNotFoundError, match=f"several names: my-qwen, {REPOSITORY}"):
        invoke("show", "qwen")
    with pytest.raises(ModelNotFoundError, match="`corral rm my-qwen`"):
        invoke("rm", "my")


@pytest.mark.parametrize(
    ("words", "expected"),
    [("run qw", "qwen3:8b"), ("run qwen3 :", "8b"), ("rm qwen3 : 8", "8b"), ("launch codex un", REPOSITORY)],
)
def test_bash_completes_names_across_a_colon(words, expected, monkeypatch, capsys):
    invoke("pull", "--yes", "qwen3:8b")
    monkeypatch.setenv("_CORRAL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "\n".join(["corral", *words.split()]))
    monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
    completion.answer_bash(app)
    assert capsys.readouterr().out.split() == [expected]


def test_a_checkpoint_that_no_backend_runs_is_not_sent_to_one(hub, home):
    config = {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5", "is_encoder_decoder": True}
    hub.add("a/t5", {"config.json": 0, "model.safetensors": 0}, json.dumps(config).encode())
    with pytest.raises(ModelError, match="no decoder, text encoder or reranker") as refusal:
        invoke("pull", "a/t5")
    assert ":safetensors" not in str(refusal.value) and "GGUF version" not in str(refusal.value)
