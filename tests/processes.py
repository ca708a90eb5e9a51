"""Helpers that watch and suspend worker processes from outside, and wait for conditions."""

import time
from contextlib import contextmanager

import psutil

# These options are minutes of work for SmolLM2, so a worker that soon falls idle has dropped the request.
ENDLESS = {"max_tokens": 2000, "ignore_eos": True, "n": 32}


def workers_of(pid=None):
    """Return the live workers of a process, by default this one."""
    return [child for child in psutil.Process(pid).children() if _is_worker(child)]


def _is_worker(process):
    try:
        return "corral.runtime.worker" in process.cmdline()
    except psutil.NoSuchProcess:  # This includes a zombie.
        return False


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def suspended(pid):
    """Hold a worker still, as a step of a large model does, so that none of its requests can end by itself."""
    worker = psutil.Process(pid)
    worker.suspend()
    try:
        yield worker
    finally:
        worker.resume()


def eventually(condition, seconds=60):
    """Poll `condition`, and return whether it became true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def is_working(processes):
    """Say whether the processes use more than a tenth of a core over the next 0.3 seconds."""

    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = spent()
    time.sleep(0.3)
    return spent() - before > 0.03


def falls_idle(processes):
    return eventually(lambda: not is_working(processes))
