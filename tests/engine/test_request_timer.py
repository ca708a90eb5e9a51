"""A cancelled request's time counts towards the phase that it was in."""

import itertools
import time

from corral.core.events import Timings
from corral.engine.timer import RequestTimer


def test_the_phase_that_a_request_is_in_lasts_until_now(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count(10, 10).__next__)
    timer = RequestTimer()
    assert timer.timings() == Timings(queue_seconds=10)
    timer.after_step(25, replying=False)
    assert timer.timings() == Timings(queue_seconds=15, prompt_seconds=15)
    timer.after_step(45, replying=True)
    assert timer.timings() == Timings(queue_seconds=15, prompt_seconds=25, reply_seconds=10)
