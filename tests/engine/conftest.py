import pytest

from corral.llama.model import Model


@pytest.fixture(scope="session")
def loaded(tiny_models):
    return {kind: Model(path) for kind, path in tiny_models.items()}


@pytest.fixture(scope="session")
def vocab(loaded):
    return loaded["dense"].vocab
