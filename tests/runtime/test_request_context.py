"""A request's context names its tenant, and lets its caller abort it and still get the worker's usage."""

from concurrent.futures import Future

import psutil
import pytest

import corral
from corral.core.events import Delta, Done, Usage
from corral.core.requests import Generate
from corral.runtime import supervisor
from corral.runtime.transport import RequestContext

CONTEXT = 2**16  # To fill it takes minutes.
PROMPT = list(range(10, 110))
ENDLESS = Generate([PROMPT], corral.Options(ignore_eos=True), return_token_ids=True)


def test_an_abort_gets_the_workers_usage(dense, monkeypatch):
    monkeypatch.setattr(supervisor, "_ABORT_SECONDS", 600)
    with corral.Engine(context=CONTEXT, threads=1) as engine:
        engine.complete(dense, PROMPT, max_tokens=1)
        abort, events = Future(), []
        for event in engine.events(dense, ENDLESS, request_context=RequestContext(abort=abort)):
            events.append(event)
            if isinstance(event, Delta):
                abort.cancel()
        *_, done = events
        sent = sum(len(event.tokens) for event in events if isinstance(event, Delta))
        assert [event for event in events if isinstance(event, Done)] == [done]
        assert done.cancelled
        assert (done.usage.prompt_tokens, done.usage.cached_tokens) == (100, 99)
        assert 0 < sent <= done.usage.completion_tokens < CONTEXT - 100
        assert engine.status()[0].running == 0


def test_an_abort_while_the_model_loads_has_used_nothing(dense, hold_next_load):
    hold_next_load()
    with corral.Engine(threads=1) as engine:
        abort = Future()
        abort.cancel()
        [done] = engine.events(dense, ENDLESS, request_context=RequestContext(abort=abort))
        assert (done.cancelled, done.usage) == (True, Usage())


@pytest.mark.parametrize("dies", [False, True], ids=["stalls", "dies"])
def test_an_abort_ends_the_request_whatever_becomes_of_its_worker(dense, dies, monkeypatch):
    monkeypatch.setattr(supervisor, "_ABORT_SECONDS", 600 if dies else 0.1)
    with corral.Engine(context=CONTEXT, threads=1) as engine:
        abort = Future()
        events = engine.events(dense, ENDLESS, request_context=RequestContext(abort=abort))
        next(events)
        worker = psutil.Process(engine.status()[0].pid)
        worker.suspend()
        abort.cancel()
        if dies:
            # The supervisor answers this after it has taken the abort.
            assert engine.status()[0].running == 1
            worker.kill()
        *_, done = events
        if not dies:
            worker.resume()
        assert (done.cancelled, done.usage) == (True, Usage())


def test_tenants_share_the_prefix_cache_only_if_their_context_says_so(dense):
    request = Generate([PROMPT], corral.Options(max_tokens=1))

    def cached_tokens(**context):
        *_, done = engine.events(dense, request, request_context=RequestContext(**context))
        return done.usage.cached_tokens

    with corral.Engine(threads=1, cache_disk=0) as engine:
        assert [cached_tokens(tenant=tenant) for tenant in ("ann", "bob", "ann")] == [0, 0, 99]
        assert [cached_tokens(tenant=tenant, share_cache=True) for tenant in ("ann", "bob")] == [0, 99]
