"""The model store in Corral's home: its format on disk, and removing models from it."""

import json
from unittest.mock import ANY

import pytest

from corral.catalog import Catalog, ModelFile
from corral.core.errors import InvalidRequestError, ModelError, ModelNotFoundError
from tests.catalog.ggufs import contents, write_gguf

FORMAT_1 = {
    "format": 1,
    "source": "Acme/Model",
    "quant": "Q8_0",
    "default": True,
    "file": "model.gguf",
    "revision": "abc",
}


@pytest.fixture
def entry(home):
    """A stored model in format 1, written without the store's code. Every later release has to open it."""
    folder = write_gguf(home / "store/models/entry/model.gguf").parent
    (folder / "corral.json").write_text(json.dumps(FORMAT_1))
    return folder


@pytest.mark.parametrize("name", ["Acme/Model", "acme/model", "acme/model:q8_0"])
def test_format_1_opens_under_one_name(name, entry, catalog):
    assert (
        catalog.find(name)
        == catalog.resolve(name)
        == ModelFile("Acme/Model", entry / "model.gguf", "completion", revision=ANY)
    )


def test_the_home_comes_from_the_environment(entry, home, monkeypatch):
    monkeypatch.setenv("CORRAL_HOME", str(home))
    assert [(info.name, info.stored) for info in Catalog().list()] == [("Acme/Model", True)]


@pytest.mark.parametrize("name", ["Acme/Model", "Acme/Model:Q8_0"])
def test_weights_stay_while_a_created_model_needs_them(name, entry, catalog):
    catalog.create("poet", "Acme/Model", temperature=1.1)
    with pytest.raises(InvalidRequestError, match="poet would lose"):
        catalog.remove(name)
    catalog.remove("poet")
    catalog.remove(name)
    assert not entry.exists()


def test_removing_frees_what_it_says(entry, catalog):
    size_bytes = sum(map(len, contents(entry).values()))
    assert catalog.remove("acme/model") == size_bytes
    assert not entry.exists()
    with pytest.raises(ModelNotFoundError):
        catalog.remove("acme/model")


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        ('{"format": 2}', "newer Corral"),
        ('{"form', "corral rm entry"),
        (json.dumps({**FORMAT_1, "file": "../../x.gguf"}), "corral rm entry"),
    ],
)
def test_an_unreadable_entry_is_listed_and_can_be_removed(manifest, problem, entry, catalog):
    (entry / "corral.json").write_text(manifest)
    (info,) = catalog.list()
    assert problem in info.problem
    catalog.remove(info.name)
    assert not entry.exists()


def test_a_damaged_stored_model_says_how_to_replace_it(entry, catalog):
    (entry / "model.gguf").write_bytes(b"")
    with pytest.raises(ModelError, match="corral rm Acme/Model"):
        catalog.resolve("acme/model")


def test_a_folder_without_a_manifest_is_not_ours(entry, catalog):
    (entry / "corral.json").unlink()
    with pytest.raises(ModelNotFoundError):
        catalog.remove("entry")
    assert (entry / "model.gguf").exists()
