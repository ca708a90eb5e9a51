import pytest

from tests import multimodal, scripted, tiny
from tests.serving import serving

_CALL = scripted.call("weather", city="Oslo")
CARELESS = {
    "No opening tag": [_CALL.removeprefix("<tool_call>\n")],
    "In the thinking": ["<think>", "Let me look.", _CALL],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, dense, smol, embedder, reranker):
    folder = tmp_path_factory.mktemp("served")
    for name, path in {"smol": smol, "embedder": embedder, "reranker": reranker}.items():
        (folder / f"{name}.gguf").symlink_to(path)
    scripted.write(folder / "scripted.gguf")
    scripted.write(folder / "careless.gguf", CARELESS)
    (folder / "half.gguf").write_bytes(dense.read_bytes()[:-5000])
    (folder / "empty.gguf").touch()
    (folder / "page.gguf").write_text("<!DOCTYPE html><html>Sign in</html>")
    with serving(dense, "--context", 2048, "--models-dir", folder) as server:
        yield server


@pytest.fixture(scope="module")
def equipped(tmp_path_factory):
    """The client of a server with two tenants, whose model sees, embeds, fills in the middle and has two adapters."""
    folder = tmp_path_factory.mktemp("equipped")
    flags = ["--context", 2048, "--threads", 1, "--embeddings", "--api-key", "mine", "--api-key", "theirs"]
    flags += ["--mmproj", multimodal.write_projector(folder / "projector.gguf")]
    for seed in (1, 2):
        flags += ["--lora", tiny.write_lora(folder / f"adapter{seed}.gguf", seed=seed)]
    for mark, token in {"pre": "<|im_start|>", "suf": "</s>", "mid": "<|marker|>"}.items():
        flags += ["--overrides", f"tokenizer.ggml.fim_{mark}_token_id=int:{tiny.TOKENS.index(token)}"]
    with serving(tiny.write(folder / "coder.gguf"), *flags) as server:
        server.http.headers["Authorization"] = "Bearer mine"
        yield server.http


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture
def client(server):
    return server.openai
