"""Fixtures for the catalog's tests: an empty home and models folder, a checkpoint and a loopback hub."""

import shutil
import threading
from types import SimpleNamespace

import pytest

from corral.catalog import Catalog
from tests.catalog.hub_server import Hub


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def steps():
    return []


@pytest.fixture
def catalog(home, models, steps):
    return Catalog(home, [models], steps.append)


@pytest.fixture(scope="session")
def pristine_checkpoint(tmp_path_factory):
    from tests.catalog.checkpoints import save_checkpoint  # Imports PyTorch.

    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def checkpoint(pristine_checkpoint, tmp_path):
    """A tiny Llama in a folder named `tiny`, free to be changed."""
    return shutil.copytree(pristine_checkpoint, tmp_path / "tiny")


@pytest.fixture
def waits(monkeypatch):
    """The seconds for which huggingface_hub would have slept before each of its retries."""
    seconds = []
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "a-stranger")
        monkeypatch.setattr("corral.catalog.hub.transfer._SECONDS_BEFORE_RETRIES", (0, 0))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.go_on.set()
        server.shutdown()
        thread.join()
