import subprocess
import sys
from contextlib import contextmanager

import psutil

from corral.runtime.worker_handle import Watchdog
from tests.processes import eventually


@contextmanager
def python(code):
    with subprocess.Popen(
        [sys.executable, "-c", f"print(flush=True)\n{code}"], stdout=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            yield process.pid
        finally:
            process.kill()


def test_a_process_that_is_blocked_hangs_unless_it_speaks():
    with python("import time; time.sleep(600)") as pid:
        watchdog = Watchdog(pid, timeout_seconds=2, threads=1)
        for _ in range(20):
            watchdog.heard = True
            assert watchdog.fault(0) is None
        assert [watchdog.fault(0) for _ in range(4)] == [None, None, None, "it stood still for 2 s"]


def test_a_process_that_computes_is_slow_until_no_step_could_take_so_long(monkeypatch):
    with python("while True: pass") as pid:
        watchdog, process = Watchdog(pid, timeout_seconds=1, threads=1), psutil.Process(pid)

        def fault_after_some_work(memory_bytes=0):
            enough = sum(process.cpu_times()[:2]) + 0.03
            assert eventually(lambda: sum(process.cpu_times()[:2]) > enough)
            return watchdog.fault(memory_bytes)

        assert not any(fault_after_some_work() for _ in range(5))
        monkeypatch.setattr("corral.runtime.worker_handle._SPIN_TIMEOUTS", 0.1)
        assert fault_after_some_work(memory_bytes=100 * 10**9) is None
        assert "processor time" in fault_after_some_work()
