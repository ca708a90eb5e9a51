"""KV offloading: evicted prefixes go to RAM and disk, and are loaded back."""

import errno
import stat
import time
from types import SimpleNamespace

import numpy as np
import pytest

from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.engine.device_profile import CPU
from corral.engine.kv_cache.disk import DiskCache, clear
from corral.engine.kv_cache.ops import LoadKV
from corral.engine.sched.cost_model import StepCostModel
from corral.llama.context import Context
from tests import tiny
from tests.engine.traffic import Traffic, text, tight_config

PROMPT = text(80)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def restart(start, cache):
    def restart(kind="dense", identity="weights", limit_bytes=10**6, ram_bytes=10**6):
        return start(
            kind, ram_bytes=ram_bytes, disk=DiskCache(cache, limit_bytes, cache / "model", identity)
        )[0]

    return restart


def reused_after_restart(restart, between=lambda: None, **second):
    """Ask one prompt before and after a restart, and return how many of its tokens the second run reused."""
    first = restart()
    cold = first.ask(PROMPT, max_tokens=5)
    first.core.close()
    between()
    warm = restart(**second).ask(PROMPT, max_tokens=5)
    assert warm.text == cold.text
    return warm.usage.cached_tokens


def files(cache):
    """List the block files, least recently used first."""
    return sorted(cache.glob("*/*.kv"), key=lambda path: path.stat().st_mtime_ns)


def test_an_evicted_conversation_comes_back_from_ram(start, kind):
    traffic, executor = start(kind, "slots", ram_bytes=10**6)
    for seed in range(4):
        traffic.ask(text(60, seed))
    before = executor.num_computed_tokens
    assert traffic.ask(text(60) + text(5)).usage.cached_tokens == 60
    assert executor.num_computed_tokens - before == 5


def test_a_long_prefix_leaves_and_returns_a_little_in_each_step(start, kind):
    changes = {"cells": 200, "token_budget": 8, "max_outputs": 8, "block_tokens": 8, "slots": 4}
    traffic, executor = start(kind, changes=changes, ram_bytes=10**7)
    traffic.ask(text(112))
    traffic.submit(text(2, seed=1), max_tokens=60, ignore_eos=True)
    request = traffic.submit(text(115, seed=2), max_tokens=1)
    while not traffic.events[request]:
        traffic.step()
    request = traffic.submit(text(112), max_tokens=1)
    traffic.drain()
    assert traffic.reply(request).usage.cached_tokens == 111
    assert max(executor.copied_tokens) < 72 < sum(executor.copied_tokens)


def test_a_slot_is_freed_for_a_request_without_offloading_a_long_prefix_at_once(start, kind):
    changes = {"cells": 160, "token_budget": 8, "max_outputs": 8, "block_tokens": 8, "slots": 4}
    traffic, executor = start(kind, changes=changes, ram_bytes=10**7)
    traffic.ask(text(112))
    for seed in range(1, 5):
        traffic.submit(text(2, seed), max_tokens=12, ignore_eos=True)
    traffic.drain()
    assert 0 < max(executor.copied_tokens) <= 2 * 160 / 4
    assert traffic.ask(text(112)).usage.cached_tokens == 111


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_a_request_that_leaves_while_it_is_loaded_leaves_a_prefix_that_the_next_completes(start, kind):
    changes = {"token_budget": 8, "max_outputs": 8, "block_tokens": 8, "slots": 4}
    traffic, _ = start(kind, changes=changes, ram_bytes=10**7)
    cold = traffic.ask(text(112), max_tokens=3)
    traffic.evict()
    traffic.submit(text(2, seed=1), max_tokens=20, ignore_eos=True)
    leaving = traffic.submit(text(112))
    traffic.step()
    traffic.core.cancel(leaving)
    assert not all(slot.has_running_state for slot in traffic.core.scheduler.cache.slots)
    warm = traffic.ask(text(112), max_tokens=3)
    assert (warm.text, warm.usage.cached_tokens) == (cold.text, 111)
    assert sum(op.end - op.start for op in traffic.kv_ops if isinstance(op, LoadKV)) == 111


def test_a_preempted_request_is_restored_instead_of_computed_again(start, kind):
    traffic, executor = start(kind, "cells", ram_bytes=10**6)
    for seed in range(2):
        traffic.submit(text(20, seed), max_tokens=70, ignore_eos=True)
    traffic.drain()
    assert traffic.core.scheduler.num_preemptions > 0
    assert executor.num_computed_tokens == 2 * (20 + 69)


def test_the_cache_survives_a_restart_even_where_the_next_turn_leaves_it_early(restart, kind):
    first = restart(kind)
    first.ask([*PROMPT, tiny.IM_END, *text(4)], max_tokens=9)
    first.core.close()
    second = restart(kind)
    assert second.ask([*PROMPT, tiny.IM_END, *text(9, seed=1)], tenant="other").usage.cached_tokens == 0
    assert second.ask([*PROMPT, tiny.IM_END, *text(9, seed=1)]).usage.cached_tokens == 81


def test_ram_overflows_to_disk_while_running(restart, cache):
    traffic = restart(ram_bytes=0)
    traffic.ask(PROMPT)
    traffic.core.scheduler.cache.evict_all()
    traffic.ask(text(3, seed=1))
    assert len(files(cache)) == 5
    assert traffic.ask(PROMPT).usage.cached_tokens == 79


def test_a_common_prefix_is_stored_once(restart, cache, kind):
    traffic = restart(kind)
    for seed in range(1, 4):
        traffic.ask(PROMPT + text(32, seed))
    traffic.core.close()
    blocks = DiskCache(cache, 10**6, cache / "model", "weights").blocks()
    assert sum(not block.is_checkpoint for block in blocks) == 5 + 3 * 2


def test_bulk_work_is_not_stored(restart, cache):
    traffic = restart()
    traffic.ask(PROMPT, offloadable=False)
    traffic.core.close()
    assert not files(cache)


def test_nothing_is_restored_where_computing_is_cheaper(restart):
    first = restart()
    first.ask(PROMPT)
    first.core.close()
    second = restart()
    offload_cache = second.runner.offload_cache
    offload_cache._costs, offload_cache._read_bytes_per_second = StepCostModel(1e-6, CPU), 1000
    assert second.ask(PROMPT).usage.cached_tokens == 0


def test_files_are_private(restart, cache):
    assert reused_after_restart(restart) == 79
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.rglob("*"))} == {0o700, 0o600}


def test_other_weights_find_nothing(restart):
    assert reused_after_restart(restart, identity="other weights") == 0


DAMAGE = {
    "a flipped bit": lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
    "a changed token": lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    "cut short": lambda data: data[:-1],
    "empty": lambda data: b"",
    "another format": lambda data: data.replace(b"corral-kv-2", b"corral-kv-1"),
    "noise": lambda data: data[:32] + bytes(range(256)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_a_log_line(restart, cache, caplog, damage):
    def spoil():
        for path in files(cache):
            path.write_bytes(DAMAGE[damage](path.read_bytes()))

    assert reused_after_restart(restart, spoil) == 0
    assert "is ignored" in caplog.text


def test_the_blocks_before_a_lost_one_are_still_used(restart, cache):
    assert reused_after_restart(restart, lambda: files(cache)[0].unlink()) == 79
    assert 0 < reused_after_restart(restart, lambda: [path.unlink() for path in files(cache)[:3]]) < 79


def test_a_full_disk_is_a_miss_and_one_log_line(restart, cache, caplog, monkeypatch):
    def full(*_):
        """Fail in the middle of writing a file."""
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("corral.engine.kv_cache.disk.zlib", SimpleNamespace(crc32=full))
    assert reused_after_restart(restart) == 0
    assert caplog.text.count("No space left") == 1
    assert not list(cache.glob("*/*.kv*"))


def test_the_disk_limit_keeps_the_latest(restart, cache):
    for seed in range(12):
        traffic = restart(limit_bytes=30_000)
        traffic.ask(text(80, seed))
        traffic.core.close()
        assert sum(path.stat().st_size for path in files(cache)) <= 30_000
    last = restart(limit_bytes=30_000)
    assert [last.ask(text(80, seed)).usage.cached_tokens > 70 for seed in (0, 11)] == [False, True]


def test_of_a_prefix_larger_than_the_disk_limit_the_start_is_kept(restart):
    first = restart(limit_bytes=8000)
    first.ask(PROMPT)
    first.core.close()
    assert 16 <= restart().ask(PROMPT).usage.cached_tokens < 79


def test_closing_with_more_than_fits_keeps_the_latest(restart, monkeypatch):
    """This holds although the clock from which the system dates new files lags, here by a whole minute."""
    clock = SimpleNamespace(time_ns=lambda: time.time_ns() + 60 * 10**9)
    monkeypatch.setattr("corral.engine.kv_cache.disk.time", clock)
    first = restart(limit_bytes=30_000)
    for seed in range(8):
        first.ask(text(80, seed))
    first.core.close()
    second = restart()
    assert [second.ask(text(80, seed)).usage.cached_tokens > 70 for seed in (0, 7)] == [False, True]


def test_what_was_deleted_behind_a_running_engine_is_stored_again(restart, cache):
    reused_after_restart(restart)
    running = restart()
    clear(cache)
    running.ask(PROMPT)
    running.core.close()
    assert restart().ask(PROMPT).usage.cached_tokens == 79


@pytest.mark.parametrize(("kind", "checkpoints"), [("dense", False), ("hybrid", False), ("window", True)])
def test_a_state_that_the_library_refuses_fails_no_request(loaded, cache, caplog, kind, checkpoints):
    config = tight_config(kind, None)
    shape = context_size_of(config, threads=1)

    def restart():
        disk = DiskCache(cache, 10**7, cache / "model", "weights")
        return Traffic(Context(loaded[kind], shape), config, loaded[kind].vocab, ram_bytes=0, disk=disk)

    def overwrite_with_valid_files_of_nonsense():
        disk = DiskCache(cache, 10**7, cache / "model", "weights")
        for block in list(disk.blocks()):
            if block.is_checkpoint == checkpoints:
                disk.write(block, np.zeros(block.size, np.uint8))

    assert reused_after_restart(restart, overwrite_with_valid_files_of_nonsense) == 0
    assert "cannot be restored" in caplog.text


def test_clearing_deletes_only_what_corral_wrote(restart, cache):
    reused_after_restart(restart)
    (cache / "notes.txt").write_text("mine")
    assert clear(cache) > 0
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]
