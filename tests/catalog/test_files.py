"""GGUF files and folders that the user keeps."""

import os
import subprocess
import sys
from unittest.mock import ANY

import gguf
import pytest

from corral.catalog import Catalog, ModelFile
from corral.catalog.weights.header import BLOCK_SIZES, read_header
from corral.core.errors import InvalidRequestError, ModelError, ModelNotFoundError
from tests.catalog.ggufs import contents, write_gguf


def test_a_file_is_used_where_it_lies(catalog, tmp_path, home, monkeypatch):
    path = write_gguf(tmp_path / "my: model.v2.GGUF")
    monkeypatch.chdir(tmp_path)
    assert catalog.resolve(path.name) == ModelFile("my: model.v2", path, "completion", revision=ANY)
    assert not home.exists()


def test_a_link_keeps_its_own_name(catalog, tmp_path):
    link = tmp_path / "friendly.gguf"
    link.symlink_to(write_gguf(tmp_path / "0a1b2c"))
    assert catalog.resolve(str(link)) == ModelFile("friendly", link, "completion", revision=ANY)


def test_a_vocabulary_of_any_strings_is_skipped(tmp_path):
    tokens = ["\0" * (number % 9) + "\n" * (1 + number % 100) for number in range(700)]
    tokens[200] = "long" * 100
    header = read_header(write_gguf(tmp_path / "a.gguf", tokens=tokens, after=7))
    assert (header.metadata["after"], [*header.tensors]) == (7, ["a", "b"])


def test_the_headers_are_described(catalog, models):
    path = write_gguf(models / "talker.gguf", **{"tokenizer.chat_template": "{{ messages }}"})
    write_gguf(models / "plain.gguf")
    write_gguf(models / "ranker.gguf", "bert", tensors=("a", "cls.output.weight"))
    info = catalog.describe("talker")
    assert (info.architecture, info.parameters, info.quantization) == ("llama", 2 * 8 * 512, "Q8_0")
    assert (info.trained_context, info.size_bytes, info.stored) == (2048, path.stat().st_size, False)
    assert [info.kind for info in catalog.list()] == ["completion", "rerank", "chat"]


def test_any_part_of_a_split_model_stands_for_all(catalog, models):
    first = write_gguf(models / "big.gguf", parts=2)
    second = models / "big-00002-of-00002.gguf"
    assert (
        catalog.resolve(str(second))
        == catalog.find("big")
        == ModelFile("big", first, "completion", revision=ANY)
    )
    (info,) = catalog.list()
    assert (info.size_bytes, info.parameters) == (first.stat().st_size + second.stat().st_size, 2 * 8 * 512)

    second.unlink()
    with pytest.raises(ModelError, match=r"big-00002-of-00002\.gguf is missing"):
        catalog.resolve(str(first))
    with pytest.raises(ModelError, match="one of 2 parts"):
        catalog.resolve(str(first.rename(models / "renamed.gguf")))


def test_a_folder_stands_for_its_one_model(catalog, tmp_path):
    folder = tmp_path / "qwen"
    small = write_gguf(folder / "qwen-q4_k_m.gguf")
    with_projector = {"mmproj": str(write_gguf(folder / "mmproj-f16.gguf", "clip"))}
    assert catalog.resolve(str(folder)) == ModelFile(
        "qwen", small, "completion", with_projector, revision=ANY
    )

    large = write_gguf(folder / "qwen-Q8_0.gguf")
    assert catalog.resolve(f"{folder}:q8_0") == ModelFile(
        "qwen:Q8_0", large, "completion", with_projector, revision=ANY
    )
    assert catalog.resolve(str(folder)).path == small

    write_gguf(folder / "llama-Q6_K.gguf")
    with pytest.raises(ModelNotFoundError, match=r"several models.*:Q4_K_M, :Q6_K, :Q8_0"):
        catalog.resolve(str(folder))


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda good: good[: len(good) // 2], "truncated: it has"),
        (lambda good: good[:-1], "truncated: it has"),
        (lambda good: good[:60], "ends inside its header"),
        (lambda good: good[:24] + bytes(len(good)), "damaged header"),
        (lambda good: good[:4] + b"\1\0\0\0" + good[8:], "version 1"),
        (lambda good: b"", "empty"),
        (lambda good: b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (lambda good: b"tjgg\3\0\0\0" + good, "before GGUF"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda good: b"PK\3\4" + good, "PyTorch"),
        (lambda good: b"hello", "not a GGUF file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault_and_hides_nothing(damage, fault, catalog, models):
    good, bad = write_gguf(models / "good.gguf"), models / "bad.gguf"
    bad.write_bytes(damage(good.read_bytes()))
    with pytest.raises(ModelError, match=fault) as raised:
        catalog.find("bad")
    assert str(bad) in str(raised.value)
    assert [info.problem for info in catalog.list()] == [str(raised.value), None]
    assert catalog.find("good").path == good


def test_no_damage_to_a_header_raises_anything_but_a_model_error(catalog, tmp_path):
    good = write_gguf(tmp_path / "good.gguf", rows=1).read_bytes()
    problems = []
    for at in range(400):
        for name, data in (("cut", good[:at]), ("changed", good[:at] + b"\xff" + good[at + 1 :])):
            (path := tmp_path / f"{name}{at}.gguf").write_bytes(data)
            problems.append(catalog.describe(str(path)).problem)
    assert all(problems[::2])


def test_an_old_bin_file_is_explained(catalog, tmp_path):
    (tmp_path / "ggml-model-q4_0.bin").write_bytes(b"lmgg" + bytes(64))
    with pytest.raises(ModelError, match=r"q4_0\.bin is in the GGML format.*download a GGUF"):
        catalog.resolve(str(tmp_path / "ggml-model-q4_0.bin"))


def test_things_that_are_not_files_are_listed_without_hanging(catalog, models):
    os.mkfifo(models / "pipe.gguf")
    (models / "dangling.gguf").symlink_to(models / "gone")
    dangling, pipe = catalog.list()
    assert "cannot be read" in dangling.problem
    assert "not a regular file" in pipe.problem


@pytest.mark.parametrize("keys", [{"architecture": "clip"}, {"general.type": "adapter"}])
def test_an_accessory_is_not_a_model(keys, catalog, tmp_path):
    with pytest.raises(ModelError, match="not a model"):
        catalog.resolve(str(write_gguf(tmp_path / "extra.gguf", **keys)))


def test_a_file_that_finishes_downloading_is_noticed(catalog, models):
    path = write_gguf(models / "late.gguf")
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert catalog.describe("late").problem
    path.write_bytes(whole)
    assert catalog.find("late").path == path


def test_the_second_of_two_models_with_one_name_says_so(home, tmp_path):
    first, second = write_gguf(tmp_path / "a/same.gguf"), write_gguf(tmp_path / "b/same.gguf")
    catalog = Catalog(home, [first.parent, second.parent, first.parent])
    assert catalog.find("same").path == first
    assert [info.problem for info in catalog.list()] == [
        None,
        f"{second} has the same name as {first}; rename one of them.",
    ]


def test_a_name_from_the_network_reaches_no_path_and_no_hub(catalog, hub, tmp_path, monkeypatch):
    outside = write_gguf(tmp_path / "outside.gguf")
    write_gguf(hub.root / "acme/model/model.gguf")
    monkeypatch.chdir(tmp_path)
    for name in (str(outside), "outside.gguf", "../outside", "acme/model", "", "\0", "x" * 100_000):
        with pytest.raises(ModelNotFoundError, match="corral pull"):
            catalog.find(name)
    assert hub.requests == 0


@pytest.mark.parametrize(
    "name", ["", "nothing", "models/absent.gguf", "a/b/c", "~nobody-here/x", "\0", "x" * 5000]
)
def test_a_mistyped_model_is_not_looked_for_on_the_hub(name, catalog, hub):
    with pytest.raises(ModelNotFoundError, match="No file, folder or model"):
        catalog.resolve(name)
    assert hub.requests == 0


def test_the_nearest_name_is_suggested(catalog, models):
    write_gguf(models / "mistral-7b.gguf")
    with pytest.raises(ModelNotFoundError, match="did you mean 'mistral-7b'"):
        catalog.find("mistrel-7b")


def test_the_users_own_files_are_never_removed(catalog, models):
    path = write_gguf(models / "mine.gguf")
    before = contents(models)
    for name in ("mine", str(path), str(models)):
        with pytest.raises(InvalidRequestError, match="deletes only"):
            catalog.remove(name)
    assert contents(models) == before


def test_a_missing_models_folder_is_an_error(home, tmp_path):
    with pytest.raises(InvalidRequestError, match="typo is not a readable folder"):
        Catalog(home, [tmp_path / "typo"])


def test_block_sizes_agree_with_the_gguf_package():
    assert gguf.GGML_QUANT_SIZES.items() <= BLOCK_SIZES.items()


def test_a_plain_file_imports_nothing_heavy(home, tmp_path):
    script = (
        "import sys; from corral.catalog import Catalog; Catalog(sys.argv[1]).resolve(sys.argv[2]);"
        "print(*{'numpy', 'gguf', 'rich', 'huggingface_hub', 'safetensors'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, home, write_gguf(tmp_path / "model.gguf")]
    assert subprocess.check_output(command, text=True).split() == []
