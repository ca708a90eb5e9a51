"""Watching worker processes from outside."""

import time

import psutil

# Minutes of work for SmolLM2, so a worker that falls idle soon has dropped it.
ENDLESS = {"max_tokens": 2000, "ignore_eos": True, "n": 32}


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [
        child for child in children if not has_ended(child) and "corral.runtime.worker" in child.cmdline()
    ]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def is_working(processes):
    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = spent()
    time.sleep(0.3)
    return spent() - before > 0.03


def falls_idle(processes):
    return eventually(lambda: not is_working(processes))
