"""`atomic_write` replaces a file whole or not at all."""

import os
import re
from pathlib import Path

import pytest

from corral.core.files import atomic_write


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "folder" / "data.bin"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


def test_readers_see_the_old_content_until_the_block_ends(target):
    with atomic_write(target) as file:
        file.write(b"new")
        file.flush()
        assert (target.read_bytes(), Path(file.name).read_bytes()) == (b"old", b"new")
    assert target.read_bytes() == b"new"
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize("under_lock", [False, True])
def test_an_interrupted_write_leaves_nothing_behind(target, under_lock):
    def write():
        with atomic_write(target, under_lock=under_lock) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert target.read_bytes() == b"old"
    assert list(target.parent.iterdir()) == [target]


def test_racing_writers_have_temporary_files_of_their_own(target):
    with atomic_write(target) as last, atomic_write(target) as first:
        assert re.fullmatch(r"data\.bin\.\w+", Path(first.name).name)
        first.write(b"first")
        last.write(b"last")
    assert target.read_bytes() == b"last"


def test_a_writer_under_a_lock_removes_what_a_killed_one_left(target):
    target.with_name(".data.bin.part").write_bytes(b"left by a killed writer")
    with atomic_write(target, under_lock=True) as file:
        file.write(b"new")
    assert target.read_bytes() == b"new"
    assert list(target.parent.iterdir()) == [target]


def test_a_private_file_is_private_from_its_creation(target):
    with atomic_write(target, mode=0o600) as file:
        assert Path(file.name).stat().st_mode & 0o777 == 0o600
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("durable", "expected"), [(False, []), (True, [(3, b"old")])])
def test_only_a_durable_write_is_synced_and_before_the_rename(target, monkeypatch, durable, expected):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, target.read_bytes())))
    with atomic_write(target, durable=durable) as file:
        file.write(b"new")
    assert synced == expected
