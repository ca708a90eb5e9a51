"""Searching a hub on loopback, and choosing the repository and the quant that suit a machine."""

import pytest
from huggingface_hub import HfApi

from corral.catalog import Catalog
from corral.catalog.fit import Capacity, best_label
from corral.catalog.hub.search import best_match, search
from corral.core.errors import DownloadError, InvalidRequestError
from corral.runtime.survey import capacity
from tests import simulated_gpu

GB = 10**9
LAPTOP = Capacity(13 * GB)
# The sizes of an 8B model's quants, in GB.
SIZES = {"Q2_K": 3.3, "Q3_K_M": 4.1, "IQ4_XS": 4.6, "Q4_K_M": 5.0, "Q6_K": 6.7, "Q8_0": 8.7, "BF16": 16.4}
# A repository, its downloads, the owner of its base model, and its size as a multiple of 8B.
REPOSITORIES = [
    ("Qwen/Qwen3-8B-GGUF", 100, "Qwen", 1),
    ("stranger/Qwen3-8B-GGUF", 900, "Qwen", 1),
    ("forger/Qwen3-8B-GGUF", 500, "forger", 1),
    ("unsloth/Qwen3-VL-8B-Instruct-GGUF", 5000, "Qwen", 1),
    ("unsloth/DeepSeek-R1-0528-Qwen3-8B-GGUF", 800, "deepseek-ai", 1),
    ("unsloth/Qwen3.5-8B-GGUF", 9000, "Qwen", 1),
    ("unsloth/Qwen3-0.8B-GGUF", 200, "Qwen", 0.1),
    ("unsloth/Qwen3-235B-A22B-GGUF", 8000, "Qwen", 30),
    ("bartowski/Qwen_Qwen3-30B-A3B-Instruct-2507-GGUF", 150, "Qwen", 4),
    ("bartowski/Llama-3.2-3B-Instruct-GGUF", 300, "meta-llama", 0.4),
    ("bartowski/Meta-Llama-3.1-8B-Instruct-GGUF", 700, "meta-llama", 1),
    ("ggml-org/gemma-3-4b-it-GGUF", 10, "google", 0.5),
    ("unsloth/gemma-3n-E4B-it-GGUF", 90, "google", 0.5),
]


@pytest.fixture
def stocked(hub):
    for name, downloads, maker, scale in REPOSITORIES:
        sizes = {f"m-{quant}.gguf": size * scale for quant, size in SIZES.items()}
        hub.add(name, sizes, downloads=downloads, tags=["conversational", f"base_model:quantized:{maker}/m"])
    hub.add("unsloth/Llama-3.2-3B-GGUF", {"base-Q4_K_M.gguf": 2}, downloads=999, tags=[])
    return hub


@pytest.mark.parametrize("splits_words", [True, False])
def test_a_name_in_ollamas_style_finds_its_model(stocked, splits_words):
    stocked.splits_words = splits_words
    expected = {
        "qwen3:8b": "Qwen/Qwen3-8B-GGUF:Q4_K_M",
        "Qwen3:8B-q8_0": "Qwen/Qwen3-8B-GGUF:Q8_0",
        "qwen3:30b": "bartowski/Qwen_Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M",
        "qwen3:latest": "unsloth/Qwen3-0.8B-GGUF:Q4_K_M",  # The 235B has more downloads, but does not fit.
        "llama3.2": "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M",
        "llama3.1:8b-instruct-fp16": "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:BF16",
        "gemma3": "ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
        "deepseek-r1:8b": "unsloth/DeepSeek-R1-0528-Qwen3-8B-GGUF:Q4_K_M",
        "llama3": None,
        "qwen3:9b": None,
        "qwen3:8b-q5_1": None,
    }
    matches = {name: best_match(name, LAPTOP) for name in expected}
    assert {name: m and f"{m[0].repository}:{m[1].label}" for name, m in matches.items()} == expected


def test_a_result_has_the_sizes_of_whole_downloads_and_the_abilities(hub):
    files = {
        "Q8_0/see-Q8_0-00001-of-00002.gguf": 9,
        "Q8_0/see-Q8_0-00002-of-00002.gguf": 8,
        "see-Q4_0.gguf": 6,
    }
    header = {"total": 12 * GB, "context_length": 4096, "chat_template": "{{ tools }}<think>"}
    hub.add("a/see", files | {"mmproj-F16.gguf": 1, "README.md": 0}, gguf=header, gated="manual", downloads=3)
    hub.add("a/see-embed", {"e.gguf": 1}, pipeline_tag="sentence-similarity", gguf={"total": "many"})
    hub.add("a/see-paint", {"p.gguf": 1}, pipeline_tag="text-to-image")
    hub.add("a/see-nothing", {"mmproj.gguf": 1})
    seeing, embedding = search("see", LAPTOP)
    assert [(one.label, one.size_bytes, one.fit) for one in seeing.quants] == [
        ("Q4_0", 7 * GB, "cpu"),
        ("Q8_0", 18 * GB, "too large"),
    ]
    assert (seeing.abilities, seeing.gated) == (("chat", "tools", "thinking", "vision"), True)
    assert (seeing.parameters, seeing.trained_context) == (12 * GB, 4096)
    assert (embedding.abilities, embedding.parameters) == (("embedding",), None)


def test_huggingface_hub_reads_the_loopback_hub_as_we_do(stocked):
    api = HfApi(endpoint=stocked.url)
    (hit,) = api.list_models(
        search="gemma-3-", filter="gguf", sort="downloads", limit=5, expand=["downloads"]
    )
    files = api.model_info(hit.id, files_metadata=True).siblings
    (ours,) = search("ggml-org gemma 3", LAPTOP)
    assert (ours.repository, ours.downloads) == (hit.id, hit.downloads)
    assert [quant.size_bytes for quant in ours.quants] == sorted(file.size for file in files)


@pytest.mark.parametrize(
    ("machine", "label", "fit"),
    [
        (Capacity(64 * GB), "Q4_K_M", "cpu"),
        (Capacity(5 * GB), "Q3_K_M", "cpu"),
        (Capacity(2 * GB), "Q4_K_M", "too large"),
        (Capacity(16 * GB, 80 * GB), "Q8_0", "gpu"),
        (Capacity(16 * GB, 8 * GB), "Q4_K_M", "gpu"),
        (Capacity(16 * GB, int(5.7 * GB)), "IQ4_XS", "gpu"),
        (Capacity(4 * GB, 4 * GB), "Q4_K_M", "partly gpu"),
        (Capacity(5 * GB, 4 * GB, gpu_uses_ram=True), "Q3_K_M", "partly gpu"),
    ],
)
def test_the_best_quant_that_fits(machine, label, fit):
    sizes = {quant: int(size * GB) for quant, size in SIZES.items()}
    assert (best_label(sizes, machine), machine.fit(sizes[label])) == (label, fit)


def test_a_pull_with_no_quant_takes_the_best_that_fits(hub, home, dense, steps):
    hub.add("a/b", {f"m-{quant}.gguf": size for quant, size in SIZES.items()}, dense.read_bytes())
    file = Catalog(home, progress=steps.append, capacity=lambda: Capacity(5 * GB)).resolve("a/b")
    assert (file.name, file.path.name) == ("a/b", "m-Q3_K_M.gguf")


def test_the_capacity_counts_every_card(gpu_backend, gpus, tmp_path, monkeypatch):
    if gpus:
        pytest.skip("The machine's own GPUs would be counted.")
    for name, value in simulated_gpu.environment(gpu_backend, tmp_path, 8192, 2048).items():
        monkeypatch.setenv(name, value)
    assert capacity.__wrapped__().gpu_bytes == 9 * 2**30


def test_a_search_that_cannot_be_made_says_why(hub):
    with pytest.raises(InvalidRequestError, match="part of a model's name"):
        search(" :", LAPTOP)
    hub.refusal = (401, "")
    with pytest.raises(DownloadError, match="HF_TOKEN"):
        search("qwen", LAPTOP)
    hub.is_portal = True
    with pytest.raises(DownloadError, match="does not answer as a model hub"):
        search("qwen", LAPTOP)
