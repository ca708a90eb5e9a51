import shutil

import psutil
import pytest

from corral.runtime import worker_handle


@pytest.fixture
def folder(tmp_path, dense):
    """A models folder with a, b and c."""
    for name in "abc":
        shutil.copy(dense, tmp_path / f"{name}.gguf")
    return tmp_path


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
