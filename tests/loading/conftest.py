from contextlib import closing

import pytest

from corral.backends.llamacpp import Loader
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.params import ContextSize
from tests import tiny

PLENTY = 2**32


@pytest.fixture
def loader(dense, tmp_path):
    def loader(path=dense, *, ceiling=PLENTY, draft=None, mmproj=None, **settings):
        spec = LoadSpec([path], "chat", draft, tmp_path / "cache", Settings.from_keywords(settings), mmproj)
        return Loader(spec, ceiling)

    return loader


@pytest.fixture
def load(loader):
    return lambda *path, **settings: loader(*path, **{"context": 256} | settings).load(1, PLENTY)


@pytest.fixture(scope="session")
def logits(dense):
    """A function that gives the logits after one fixed text, which is too short for the CPU's tiled attention."""

    def logits(path=dense, **settings):
        model = Model(path, Settings.from_keywords(settings))
        with closing(Context(model, ContextSize(256, 1, 64, 1, 1))) as context:
            context.add(0, 0, range(tiny.FIRST_WORD, tiny.FIRST_WORD + 50), outputs=1)
            return context.decode()[0].copy()

    return logits


@pytest.fixture(scope="session")
def loras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    return [tiny.write_lora(folder / f"{seed}.gguf", seed=seed) for seed in (1, 2)]
