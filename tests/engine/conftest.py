"""Fixtures of the engine's tests: tiny models of each kind, and an engine core on a fake executor."""

from dataclasses import replace

import pytest

from corral.llama.model import Model
from corral.llama.params import Placement
from tests import tiny
from tests.engine.fake_executor import FakeExecutor
from tests.engine.traffic import Traffic, tight_config


@pytest.fixture(scope="session")
def placement(gpus):
    """Every layer on the machine's GPUs, if it has any."""
    return Placement(gpus, gpu_layers=99 if gpus else 0)


@pytest.fixture(scope="session")
def loaded(tiny_models, placement):
    """The tiny models, loaded, by kind."""
    return {kind: Model(path, placement=placement) for kind, path in tiny_models.items()}


@pytest.fixture(scope="session")
def vocab(loaded):
    return loaded["dense"].vocab


@pytest.fixture(params=list(tiny.KINDS))
def kind(request):
    """Each kind of model in turn: full attention, sliding-window, recurrent, and their hybrids."""
    return request.param


@pytest.fixture
def start(vocab):
    """A function that returns a `Traffic` and its fake executor. `changes` override the `SchedulerConfig`."""

    def start(kind="dense", scarce=None, changes=None, **features):
        config = replace(tight_config(kind, scarce), **changes or {})
        executor = FakeExecutor(config, vocab.size)
        return Traffic(executor, config, vocab, **features), executor

    return start
