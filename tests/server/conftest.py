import pytest

from tests import scripted
from tests.serving import serving


@pytest.fixture(scope="package")
def server(tmp_path_factory, dense, smol, embedder, reranker):
    folder = tmp_path_factory.mktemp("served")
    for name, path in {"smol": smol, "embedder": embedder, "reranker": reranker}.items():
        (folder / f"{name}.gguf").symlink_to(path)
    scripted.write(folder / "scripted.gguf")
    (folder / "half.gguf").write_bytes(dense.read_bytes()[:-5000])
    (folder / "empty.gguf").touch()
    (folder / "page.gguf").write_text("<!DOCTYPE html><html>Sign in</html>")
    with serving(dense, "--context", 2048, "--models-dir", folder) as server:
        yield server


@pytest.fixture
def client(server):
    return server.openai
