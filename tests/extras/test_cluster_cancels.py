"""What the ingress asks of its replicas when a caller leaves. Ray is not started."""

import asyncio

import pytest

import corral
from corral.cluster.transport import RayTransport
from corral.core.events import Done, Started, Usage
from corral.core.requests import Generate
from corral.runtime.transport import RequestContext, RequestHandle


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_request_whose_caller_left_is_aborted_once_and_reports_what_it_used(engine, dense, is_finished):
    resolved = engine.resolver.look_up(str(dense), trusted=True)
    last, broadcasts = Done(Usage(completion_tokens=7), cancelled=not is_finished), []

    async def main():
        aborted, observed, delivered = asyncio.Event(), asyncio.Queue(), []

        class Replicas(RayTransport):
            async def _attempt(self, relay):
                yield [Started(), last] if is_finished else [Started()]
                if is_finished:
                    await asyncio.sleep(0.01)  # Ray closes a stream some time after its last item.
                else:
                    await aborted.wait()
                    yield [last]

            async def _broadcast(self, method, *_):
                broadcasts.append(method)
                aborted.set()

        transport, context = Replicas(), RequestContext(on_events=observed.put_nowait)
        handle = RequestHandle(resolved, Generate(["a"], corral.Options()), delivered.append, context=context)
        transport.submit(handle)
        first = await observed.get()
        transport.cancel(handle)
        transport.cancel(handle)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        assert delivered == [first]
        assert (first if is_finished else observed.get_nowait())[-1] == last

    asyncio.run(main())
    assert broadcasts == ([] if is_finished else ["abort"])
