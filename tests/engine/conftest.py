from dataclasses import replace

import pytest

from corral.llama.model import Model
from tests import tiny
from tests.engine.fake_memory import FakeMemory
from tests.engine.traffic import Traffic, tight_limits


@pytest.fixture(scope="session")
def loaded(tiny_models):
    return {kind: Model(path) for kind, path in tiny_models.items()}


@pytest.fixture(scope="session")
def vocab(loaded):
    return loaded["dense"].vocab


@pytest.fixture(params=list(tiny.KINDS))
def kind(request):
    return request.param


@pytest.fixture
def start(vocab):
    def start(kind="dense", scarce=None, changes=None, **features):
        config = replace(tight_limits(kind, scarce), **changes or {})
        memory = FakeMemory(config, vocab.size)
        return Traffic(memory, config, vocab, **features), memory

    return start
