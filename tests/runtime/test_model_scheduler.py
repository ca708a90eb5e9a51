"""The model scheduler against simulated workers and clients, on a clock of its own."""

import heapq
import itertools
import math
import random
from functools import partial

import pytest

from corral.core.model_info import MemoryNeed
from corral.runtime.model_scheduler import (
    AdmitRequest,
    Grant,
    ModelScheduler,
    ModelSpec,
    PendingRequest,
    StartWorker,
    StopWorker,
)


class World:
    """Checks the scheduler's invariants against its own account of the workers."""

    def __init__(self, max_loaded=math.inf, ceiling=100, needs=None, load_seconds=1.0):
        self.scheduler, self.max_loaded, self.ceiling = ModelScheduler(max_loaded), max_loaded, ceiling
        self.needs, self.load_seconds = needs or {}, load_seconds
        self.now, self.agenda, self.order = 0.0, [], itertools.count()
        self.alive, self.bytes, self.ready, self.running, self.jobs = {}, {}, set(), set(), {}
        self.starts, self.stops, self.waits = [], [], []

    def later(self, seconds, happening):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), happening))

    def ask(self, key, seconds=0.1, then=lambda: None, keep_alive=None, **fields):
        request = PendingRequest(ModelSpec(key), keep_alive, **fields)
        self.jobs[request] = seconds, then
        self.scheduler.add(request, self.now)
        return request

    def client(self, key, requests, seconds=0.1):
        """Send one request after another, with a short pause between."""
        if requests:
            self.ask(key, seconds, lambda: self.later(0.01, lambda: self.client(key, requests - 1, seconds)))

    def finish(self, request):
        if job := self.jobs.pop(request, None):
            self.running.discard(request)
            self.scheduler.remove(request, self.now)
            job[1]()

    def end(self, key, crashed=False):
        if self.alive.pop(key, None):
            self.bytes.pop(key, None)
            self.ready.discard(key)
            for request in self.scheduler.ended(key, self.now, crashed=crashed).running:
                self.finish(request)

    def in_worker(self, key, seconds, happening):
        life = self.alive[key]
        self.later(seconds, lambda: self.alive.get(key) is life and happening())

    def loaded(self, key):
        self.ready.add(key)
        self.scheduler.loaded(key, self.bytes[key], self.load_seconds, self.now)

    def do(self, action):
        match action:
            case StartWorker(PendingRequest(ModelSpec(key), is_trial=is_trial)):
                assert key not in self.alive
                assert is_trial or len(self.alive) < self.max_loaded
                self.alive[key] = object()
                self.starts.append((key, self.now))
                need = MemoryNeed(*self.needs.get(key, (1, 1)), self.ceiling)
                self.in_worker(key, 0.1, partial(self.scheduler.measured, key, need))
            case Grant(key, room):
                least, wanted = self.needs.get(key, (1, 1))
                assert room >= least
                self.bytes[key] = min(wanted, room)
                self.in_worker(key, self.load_seconds, partial(self.loaded, key))
            case AdmitRequest(request):
                assert request.model.key in self.ready
                self.running.add(request)
                self.waits.append(self.now - request.arrived)
                self.later(self.jobs[request][0], partial(self.finish, request))
            case StopWorker(key, reason):
                assert all(request.model.key != key for request in self.running)
                self.ready.discard(key)
                self.stops.append((key, reason, self.now))
                self.in_worker(key, 0.1, partial(self.end, key))
        assert len(self.bytes) <= self.max_loaded
        assert len(self.alive) <= self.max_loaded + 1
        assert sum(self.bytes.values()) <= self.ceiling or len(self.bytes) == 1

    def run(self):
        for _ in range(100_000):
            for action in self.scheduler.schedule(self.now):
                self.do(action)
            if self.agenda and self.agenda[0][0] <= self.scheduler.due:
                self.now, _, happening = heapq.heappop(self.agenda)
                happening()
            elif self.scheduler.due < math.inf:
                self.now = self.scheduler.due
            else:
                break
        assert not self.jobs, "a request was never answered"
        return self

    def in_turn(self, *keys):
        for key in keys:
            self.ask(key)
            self.run()
            self.now += 10
        return self

    @property
    def evicted(self):
        return [key for key, reason, _ in self.stops if reason == "evicted"]


def random_world(draw):
    keys = "abcd"[: draw.randint(2, 4)]
    needs = {key: sorted(draw.choices(range(10, 120), k=2)) for key in keys}
    return keys, World(draw.choice([1, 2, 3, math.inf]), 100, needs, draw.choice([0.1, 1, 3]))


@pytest.mark.parametrize("seeds", range(4))
def test_under_any_traffic_limits_hold_and_every_request_is_answered(seeds):
    for seed in range(100 * seeds, 100 * seeds + 100):
        draw = random.Random(seed)
        keys, world = random_world(draw)

        def happen(draw=draw, keys=keys, world=world):
            key, chance = draw.choice(keys), draw.random()
            if chance < 0.05:
                world.end(key, crashed=True)
            elif chance < 0.1:
                world.scheduler.retire(key, world.now)
            else:
                trial = {"is_trial": True, "replaces": draw.choice([None, *keys])} if chance > 0.7 else {}
                request = world.ask(
                    key, draw.expovariate(1), keep_alive=draw.choice([None, None, 0, 2, math.inf]), **trial
                )
                if chance < 0.3 or chance > 0.9:
                    world.later(draw.expovariate(1), partial(world.finish, request))

        for _ in range(60):
            world.later(draw.uniform(0, 60), happen)
        world.run()


def test_nobody_starves_though_no_model_is_ever_idle():
    for seed in range(40):
        keys, world = random_world(random.Random(seed))
        for key, seconds in itertools.product(keys, (0.7, 1.1)):
            world.later(seconds, partial(world.client, key, 150, seconds))
        time_slice = max(4 * world.load_seconds, 2) + world.load_seconds + 2
        assert max(world.run().waits) < len(keys) * time_slice, seed


def test_alternating_clients_take_turns_of_many_requests():
    world = World(max_loaded=1)
    world.client("a", 200)
    world.client("b", 200)
    world.run()
    assert 4 < len(world.starts) <= 14
    assert max(world.waits) < 7


def test_the_least_recently_used_goes_first():
    assert World(max_loaded=2).in_turn(*"abacb").evicted == ["b", "a"]


def test_an_idle_model_goes_before_a_busy_one_that_is_older():
    world = World(max_loaded=2)
    world.ask("a", seconds=100)
    world.later(10, lambda: world.ask("b"))
    world.later(20, lambda: world.ask("c"))
    assert world.run().evicted == ["b"]
    assert max(world.waits) < 2


def test_only_as_many_are_evicted_as_memory_calls_for():
    needs = dict.fromkeys("abc", (30, 30)) | {"d": (20, 60)}
    assert World(needs=needs).in_turn(*"abcd").evicted == ["a", "b"]


def test_a_model_makes_do_with_less_rather_than_wait_for_a_busy_one():
    world = World(needs={"a": (70, 70), "b": (20, 60)})
    world.ask("a", seconds=100)
    world.later(10, lambda: world.ask("b"))
    assert world.run().bytes == {"a": 70, "b": 30}


def test_nothing_is_evicted_for_a_request_that_was_cancelled():
    world = World(max_loaded=1)
    world.ask("a", seconds=5)
    world.later(2, partial(world.finish, world.ask("b")))
    assert not world.run().stops


@pytest.mark.parametrize("is_trial", [False, True])
def test_nothing_is_evicted_on_account_of_a_trial_that_is_then_refused(is_trial):
    world = World(max_loaded=2).in_turn("a")
    refused = world.ask("huge", is_trial=True)
    world.ask("b", is_trial=is_trial)
    measured = world.scheduler.measured
    world.scheduler.measured = lambda key, need: key == "huge" or measured(key, need)
    world.later(5, lambda: (world.finish(refused), world.end("huge")))
    assert world.run().ready == {"a", "b"}


def test_keep_alive_counts_from_the_last_request_and_holds_for_those_without_one():
    world = World()
    world.ask("a", seconds=50, keep_alive=30)
    world.later(70, lambda: world.ask("a", seconds=1))
    assert world.run().stops == [("a", "expired", 101)]


def test_restarts_back_off_and_are_forgiven():
    world, delays = World(), []
    for pause in [0] * 8 + [200]:
        world.ask("a")
        world.run()
        world.now += pause
        world.end("a", crashed=True)
        crashed_at = world.now
        world.ask("a")
        delays.append(round(world.run().starts[-1][1] - crashed_at))
    assert delays == [0, 1, 2, 4, 8, 16, 30, 30, 0]


@pytest.mark.parametrize(("wanted", "ram_bytes", "waits"), [(80, 1000, True), (9, 1000, False), (9, 5, True)])
def test_a_model_waits_for_a_full_gpu_unless_it_is_small_and_fits_in_ram(wanted, ram_bytes, waits):
    scheduler = ModelScheduler(math.inf)
    first, second = PendingRequest(ModelSpec("a")), PendingRequest(ModelSpec("b"))
    for request in (first, second):
        scheduler.add(request, 0)
    scheduler.schedule(0)
    for key, gpu_bytes in (("a", 150), ("b", wanted)):
        scheduler.measured(key, MemoryNeed(1, 1, ram_bytes), {"GPU0": MemoryNeed(0, gpu_bytes, 100)})
    assert scheduler.schedule(1) == [Grant("a", ram_bytes)]
    assert scheduler.schedule(2) == []  # They load one at a time.
    scheduler.loaded("a", 1, 1.0, 3, {"GPU0": 98})
    assert scheduler.schedule(3) == [*([] if waits else [Grant("b", ram_bytes - 1)]), AdmitRequest(first)]
    scheduler.remove(first, 4)
    assert scheduler.schedule(5) == ([StopWorker("a", "evicted")] if waits else [])
