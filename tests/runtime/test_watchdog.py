import subprocess
import sys
from contextlib import contextmanager

import psutil

from corral.core.hang_detector import HangDetector, ResourceUsage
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
            assert watchdog.check(0) is None
        assert [watchdog.check(0) for _ in range(4)] == [None, None, None, "it stood still for 2 s"]


def test_a_process_that_computes_is_slow_until_no_step_could_take_so_long(monkeypatch):
    with python("while True: pass") as pid:
        watchdog, process = Watchdog(pid, timeout_seconds=1, threads=1), psutil.Process(pid)

        def check_after_some_work(memory_bytes=0):
            enough = sum(process.cpu_times()[:2]) + 0.03
            assert eventually(lambda: sum(process.cpu_times()[:2]) > enough)
            return watchdog.check(memory_bytes)

        assert not any(check_after_some_work() for _ in range(5))
        monkeypatch.setattr("corral.runtime.worker_handle._SPIN_TIMEOUTS", 0.1)
        assert check_after_some_work(memory_bytes=100 * 10**9) is None
        assert "processor time" in check_after_some_work()


def test_a_trickle_of_cpu_time_is_work_only_if_it_adds_up_within_the_span():
    def stalls(span_seconds, working_cores):
        samples = (ResourceUsage(cpu_seconds=0.04 * count) for count in range(1, 7))
        detector = HangDetector(
            samples.__next__, working_cores=working_cores, span_seconds=span_seconds, sample_seconds=1
        )
        return [detector.add_wait(1) for _ in range(6)]

    assert stalls(span_seconds=10, working_cores=0.01) == [1, 2, 0, 1, 2, 0]
    assert stalls(span_seconds=1, working_cores=0.05) == [1, 2, 3, 4, 5, 6]


def test_short_waits_add_up_until_an_answer_or_the_disk_ends_the_stall():
    usage = ResourceUsage()
    detector = HangDetector(lambda: usage, working_cores=0.05, span_seconds=1, sample_seconds=1)
    assert [detector.add_wait(0.5) for _ in range(5)] == [0, 1, 1, 2, 2]
    detector.answered()
    assert [detector.add_wait(0.5) for _ in range(2)] == [0, 1]
    usage = ResourceUsage(disk_bytes=1)
    assert [detector.add_wait(1) for _ in range(2)] == [0, 1]
