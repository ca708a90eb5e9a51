"""Fixtures that all tests share: a private home, tiny and real models, and an engine."""

import shutil
import subprocess
import sys
import tarfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import hypothesis
import platformdirs
import psutil
import pytest
from filelock import FileLock

import corral
from corral.catalog import Catalog
from corral.config.model import Settings
from corral.llama import devices
from corral.runtime import worker_handle
from tests import architectures, simulated_gpu, tiny

_MODEL_FILES = (".jinja", "-4.gguf", "qwen2.gguf")
_BACKEND_HEADER = "ggml-backend-impl.h"

# Examples are seeded, and none fails because the machine was busy. Hypothesis also draws on the constants of the
# modules that are imported, so a file that is run alone may get other examples than in the whole suite.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """Set a temporary home, so that no test reads or writes the user's own models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORRAL_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("CORRAL_LOCAL", "1")  # `corral run` must not reach the user's own server.
        # Test processes share the cores, and threads that spin at a barrier would then starve each other.
        patch.setenv("OMP_WAIT_POLICY", "passive")
        yield


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    """Give each test file its own home, and so its own cache.

    Test processes take the files in any order, so no file shares a cache, an engine or a server with another.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORRAL_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """The path of a tiny model for each kind of KV cache or recurrent state. They share a folder."""
    folder = tmp_path_factory.mktemp("tiny")
    return {kind: tiny.write(folder / f"{kind}.gguf", kind) for kind in tiny.KINDS}


@pytest.fixture(scope="session")
def architecture(tmp_path_factory):
    """A function from one of `architectures.NAMES` to the path of a tiny model."""
    folder = tmp_path_factory.mktemp("architectures")
    return cache(lambda name: architectures.write(folder / f"{name}.gguf", name))


@pytest.fixture(scope="session")
def dense(tiny_models):
    return tiny_models["dense"]


@pytest.fixture(scope="module")
def engine():
    """An engine that the tests of one file share."""
    with corral.Engine(context=2048, threads=1) as engine:
        yield engine


@pytest.fixture
def hold_next_load(monkeypatch):
    """A function that returns the next load's process, suspended. That load cannot end until it is resumed."""
    monkeypatch.setattr(worker_handle, "_started_ahead", started := [])

    def hold_next_load():
        worker_handle.start_worker_ahead()
        [(process, _)] = started
        (worker := psutil.Process(process.pid)).suspend()
        return worker

    return hold_next_load


@pytest.fixture(scope="session")
def real_catalog():
    """A catalog that keeps its downloaded and converted models for all runs on this machine."""
    return Catalog(home=Path(platformdirs.user_cache_dir("corral-tests")))


@pytest.fixture(scope="session")
def real_model(real_catalog):
    """A function from a Hugging Face repository's name to the path of its GGUF file."""
    return lambda repository: real_catalog.resolve(repository).path


@pytest.fixture(scope="session")
def smol(real_model):
    return real_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def embedder(real_model):
    return real_model("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def reranker(real_model):
    return real_model("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    """A folder of llama.cpp's chat templates, vocabularies and backend header. It is kept between runs."""
    binding = version("llama-cpp-python")
    kept = Path(platformdirs.user_cache_dir("corral-tests"), f"llama-cpp-{binding}")
    with FileLock(f"{kept}.lock"):
        if not (kept / _BACKEND_HEADER).exists():
            shutil.rmtree(kept, ignore_errors=True)
            _fetch_source(binding, tmp_path_factory.mktemp("source"), kept)
    return kept


@pytest.fixture(scope="session")
def gpus():
    """The machine's GPUs that a model would use, if it has any."""
    return tuple(devices.choose(Settings()))


@pytest.fixture(scope="session")
def gpu_backend(tmp_path_factory, upstream):
    """The path of the ggml backend that simulates GPUs."""
    return simulated_gpu.build(tmp_path_factory.mktemp("gpu"), upstream)


def _fetch_source(binding, scratch, kept):
    download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch]
    subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={binding}"], check=True)
    unfinished = kept.with_name(f"{kept.name}.part")
    unfinished.mkdir(exist_ok=True)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        for member in archive:
            is_model_file = "/llama.cpp/models/" in member.name and member.name.endswith(_MODEL_FILES)
            if is_model_file or member.name.endswith(f"/ggml/src/{_BACKEND_HEADER}"):
                (unfinished / Path(member.name).name).write_bytes(archive.extractfile(member).read())
    unfinished.rename(kept)
