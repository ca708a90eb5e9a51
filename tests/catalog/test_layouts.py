"""The layouts of real GGUF repositories resolve alike on the hub, in a folder and in Hugging Face's cache."""

import json
from pathlib import PurePath

import pytest

from corral.catalog.side_files import pair_side_files, repository_models
from corral.core.errors import ModelError, ModelNotFoundError
from tests.catalog.ggufs import write_gguf

MTP_LAYERS = {"llama.nextn_predict_layers": 1}
GGML_ORG = "X-Q4_0 X-Q8_0 mtp-X-Q4_0 mtp-X-Q8_0"
UNSLOTH = "X-UD-Q4_K_M X-MXFP4_MOE UD-Q8_K_XL/X-UD-Q8_K_XL imatrix_unsloth mmproj-BF16 mmproj-F16 mmproj-F32"


def write_layout(folder, names):
    """Write each named file with the header of what its name says that it is."""
    for name in names.split():
        path = folder / f"{name}.gguf"
        if "mmproj" in name:
            write_gguf(path, "clip")
        elif name.startswith(("mtp-", "MTP/")):
            write_gguf(path, tensors=["blk.2.nextn.eh_proj.weight"], **MTP_LAYERS)
        elif any(word in name for word in ("eagle3", "dflash", "dspark")):
            write_gguf(path, "eagle3" if "eagle3" in name else "dflash")
        elif name.startswith("imatrix") or name.endswith("X-imatrix"):
            write_gguf(path, **{"general.type": "imatrix"})
        else:
            write_gguf(path, parts=2 if "/" in name else 1)


def files_of(model):
    paths = (model.path, model.settings.get("mmproj"), model.mtp_head)
    return " ".join(PurePath(path).stem.removesuffix("-00001-of-00002") for path in paths if path)


@pytest.fixture(params=["hub", "folder", "cache"])
def publish(request, hub, models, tmp_path):
    """Put files where the parameter says, and return the name that stands for them."""
    folder, name = {
        "hub": (hub.root / "acme/X", "acme/X"),
        "folder": (tmp_path / "X", str(tmp_path / "X")),
        "cache": (models / "models--acme--X/snapshots/abc", "acme/X"),
    }[request.param]

    def publish(names):
        write_layout(folder, names)
        return name

    return publish


@pytest.mark.parametrize(
    ("layout", "tag", "files"),
    [
        (GGML_ORG, "", "X-Q4_0 mtp-X-Q4_0"),
        (GGML_ORG, ":X-Q4_0", "X-Q4_0 mtp-X-Q4_0"),
        (GGML_ORG, ":q8_0", "X-Q8_0 mtp-X-Q8_0"),
        ("X-Q4_K_M mtp-X-BF16 mtp-X-Q8_0", "", "X-Q4_K_M mtp-X-Q8_0"),
        ("X-Q8_0 eagle3-X-Q4_K_M dflash-X-Q4_0 dspark-X-Q8_0 X-eagle3-Q8_0 X-imatrix", "", "X-Q8_0"),
        (UNSLOTH, "", "X-UD-Q4_K_M mmproj-F16"),
        (UNSLOTH, ":Q4_K_M", "X-UD-Q4_K_M mmproj-F16"),
        (UNSLOTH, ":mxfp4_moe", "X-MXFP4_MOE mmproj-F16"),
        (UNSLOTH, ":MXFP4", "X-MXFP4_MOE mmproj-F16"),
        (UNSLOTH, ":Q8_K_XL", "X-UD-Q8_K_XL mmproj-F16"),
        ("X-UD-Q4_K_M X-Q4_K_M", ":Q4_K_M", "X-Q4_K_M"),
        ("gemma-3-27b-it-q4_0 mmproj-model-f16-27B", "", "gemma-3-27b-it-q4_0 mmproj-model-f16-27B"),
        ("X-Q4_K_M X-f16 mmproj-X-Q8_0 mmproj-X-f16", "", "X-Q4_K_M mmproj-X-Q8_0"),
        ("X-Q4_K_M X-f16 mmproj-X-Q8_0 mmproj-X-f16", ":F16", "X-f16 mmproj-X-f16"),
        ("X.i1-Q4_K_M X-IQ4_XS-4.2bpw mmproj-F16", "", "X.i1-Q4_K_M mmproj-F16"),
        ("X-Q4_K_M X-bf16/X-bf16 mmproj-X-f16", ":bf16", "X-bf16 mmproj-X-f16"),
        ("X-Q8_0 X-Q4_0 MTP/X-Q8_0-MTP MTP/X-F16-MTP", ":Q8_0", "X-Q8_0 X-Q8_0-MTP"),
        # These are whole models, whatever their names suggest.
        ("X-IQ2_XXS-imatrix X-Q8_0", ":IQ2_XXS", "X-IQ2_XXS-imatrix"),
        ("X-MTP-Q4_K_M X-Q8_0", ":Q4_K_M", "X-MTP-Q4_K_M"),
        ("X-Q4_K_M-MTP X-Q8_0", ":Q4_K_M", "X-Q4_K_M-MTP"),
        ("x-mtp-q4_k_m x-mtp-q8_0", "", "x-mtp-q4_k_m"),
    ],
)
def test_a_name_finds_the_model_and_its_side_files(layout, tag, files, publish, catalog):
    model = catalog.resolve(publish(layout) + tag)
    assert (files_of(model), model.warnings) == (files, ())
    assert [info.problem for info in catalog.list() if info.problem] == []


@pytest.mark.parametrize("publish", ["hub", "folder"], indirect=True)
@pytest.mark.parametrize(
    ("layout", "tag", "error"),
    [
        ("X-MXFP4 eagle3-X-Q8_0", ":Q8_0", r"has no Q8_0; end its name with one of :MXFP4\.$"),
        ("X-BF16 X-Q8_0", ":F16", "has no F16"),
        ("a-Q4_0 b-Q4_0 c-Q8_0", ":Q4_0", r"has several models with Q4_0; .* one of :a-Q4_0, :b-Q4_0\.$"),
        ("a-Q4_0 b-Q4_0", "", "holds several models"),
        ("eagle3-X-Q8_0", "", "eagle3-X-Q8_0.gguf is a draft head, not a model"),
    ],
)
def test_a_name_that_means_no_one_model_is_refused(layout, tag, error, publish, catalog, hub):
    with pytest.raises(ModelNotFoundError, match=error):
        catalog.resolve(publish(layout) + tag)
    assert hub.downloads == []


@pytest.mark.parametrize("name", ["mtp-X-Q8_0", "eagle3-X-Q8_0", "dspark-X-Q8_0"])
def test_a_draft_head_is_no_model_under_any_name(name, catalog, hub, models):
    write_layout(hub.root / "acme/X", f"X-Q8_0 {name}")
    with pytest.raises(ModelNotFoundError, match="is a draft head"):
        catalog.resolve(f"acme/X:{name}.gguf")
    renamed = (hub.root / f"acme/X/{name}.gguf").rename(models / "innocent.gguf")
    with pytest.raises(ModelError, match="is a draft head"):
        catalog.resolve(str(renamed))


def test_a_model_with_its_mtp_layers_built_in_is_a_model(catalog, models, hub):
    for folder in (models, hub.root / "acme/X"):
        write_gguf(folder / "x-q4_0.gguf")
        write_gguf(folder / "x-mtp-q4_0.gguf", tensors=["blk.2.a", "blk.0.a"], **MTP_LAYERS)
    assert [(info.name, info.problem) for info in catalog.list()] == [("x-mtp-q4_0", None), ("x-q4_0", None)]
    assert files_of(catalog.resolve("acme/X:x-mtp-q4_0")) == "x-mtp-q4_0"
    assert files_of(catalog.resolve("acme/X:Q4_0")) == "x-q4_0"


def test_a_folder_in_a_models_folder_lends_its_name_to_its_model(catalog, models):
    write_layout(models / "gemma", GGML_ORG)
    write_layout(models / "mixed", "a-Q4_0 b-Q8_0")
    assert files_of(catalog.find("gemma")) == "X-Q4_0 mtp-X-Q4_0"
    with pytest.raises(ModelNotFoundError):
        catalog.find("mixed")
    other = write_gguf(models / "other/deep/gemma.gguf")
    assert catalog.find("gemma").path == other


def test_an_unusable_draft_head_is_a_warning(catalog, models):
    write_layout(models, "X-Q4_0 mtp-X-Q4_0")
    (models / "story.yaml").write_text("model: X-Q4_0.gguf\ndraft_model: mtp-X-Q4_0.gguf")
    story = catalog.find("story")
    assert (story.settings, "`draft_model` left unused: it is a draft head" in story.warnings[0]) == (
        {},
        True,
    )
    (models / "mtp-X-Q4_0.gguf").write_bytes(b"")
    plain = catalog.find("X-Q4_0")
    assert (plain.mtp_head, "runs without that MTP head" in plain.warnings[0]) == (None, True)


def test_a_repositorys_side_files_need_not_be_named_after_its_model(catalog, hub):
    write_layout(hub.root / "acme/X", "tuned-APEX-Mini tuned-APEX-Full vision/mmproj-base-F16 MTP/mtp-base")
    model = catalog.resolve("acme/X:mini")
    assert files_of(model) == "tuned-APEX-Mini mmproj-base-F16 mtp-base"
    assert files_of(catalog.create("copy", "acme/X:Mini")) == files_of(model)


def test_every_tag_of_a_stored_model_finds_it_without_another_download(catalog, hub):
    write_layout(hub.root / "acme/X", UNSLOTH)
    model = catalog.resolve("acme/X")
    hub.downloads.clear()
    assert catalog.resolve("acme/X:X-UD-Q4_K_M") == model
    hub.requests = 0
    assert catalog.find("acme/x:q4_k_m") == catalog.find("acme/X:X-UD-Q4_K_M") == model
    assert (hub.downloads, hub.requests) == ([], 0)


def test_a_model_that_was_stored_under_an_older_label_is_not_downloaded_again(catalog, hub, home):
    write_layout(hub.root / "acme/X", GGML_ORG)
    weights = write_gguf(home / "store/models/old/X-Q4_0.gguf")
    keys = {"source": "acme/X", "quant": "X-Q4_0", "default": False, "file": weights.name, "revision": "abc"}
    weights.with_name("corral.json").write_text(json.dumps({"format": 1, **keys}))
    names = ["acme/X:Q4_0", "acme/X", "acme/X:X-Q4_0"]
    assert {catalog.resolve(name).path for name in names} == {catalog.find(name).path for name in names}
    assert ([info.path for info in catalog.list()], hub.downloads) == ([weights], [])


@pytest.mark.parametrize(
    ("files", "in_repository", "pairs"),
    [
        ("a-Q4_0 a-Q8_0 mmproj-F32 mmproj-F16", False, {"a-Q4_0": "mmproj-F16", "a-Q8_0": "mmproj-F16"}),
        ("ggml-model-q4_k mmproj-model-f16", False, {"ggml-model-q4_k": "mmproj-model-f16"}),
        ("a-Q4_0 b.Q4_0 c mmproj-a-f16 b.mmproj-Q8_0", False, {"a-Q4_0": "mmproj-a-f16", "b.Q4_0": "b.mmproj-Q8_0"}),
        ("qwen-vl-instruct mmproj-Qwen-VL", False, {"qwen-vl-instruct": "mmproj-Qwen-VL"}),
        ("a b mmproj-F16", False, {}),
        ("llama mmproj-gemma", False, {}),
        ("a b mmproj-F16", True, {"a": "mmproj-F16", "b": "mmproj-F16"}),
        ("x-2B x-7B mmproj-x-2B", True, {"x-2B": "mmproj-x-2B"}),
        ("s/a l/b c s/mmproj-F32 mmproj-F16", True, {"a": "mmproj-F32", "b": "mmproj-F16", "c": "mmproj-F16"}),
        ("s/a l/b s/mmproj-F16", True, {"a": "mmproj-F16"}),
    ],
)  # fmt: skip
def test_a_projector_never_goes_to_another_model_than_its_own(files, in_repository, pairs):
    paths = [PurePath(f"{name}.gguf") for name in files.split()]
    found = pair_side_files(repository_models(paths), paths, in_repository=in_repository)
    assert {model.stem: side.projector.stem for model, side in found.items() if side.projector} == pairs
