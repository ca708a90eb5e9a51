import shutil

import pytest


@pytest.fixture
def folder(tmp_path, dense):
    """A models folder with a, b and c."""
    for name in "abc":
        shutil.copy(dense, tmp_path / f"{name}.gguf")
    return tmp_path
