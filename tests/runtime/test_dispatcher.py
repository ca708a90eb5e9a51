"""Once things are quiet, a loaded model has the settings that are reported for it, however its loads overlapped."""

import math
from queue import SimpleQueue

import pytest

import corral
from corral.client.base import load_blocking
from corral.runtime.dispatcher import Dispatcher
from corral.runtime.model_scheduler import ModelScheduler
from corral.runtime.resolver import NewSettings
from corral.runtime.transport import RequestHandle
from tests.processes import eventually


@pytest.fixture
def engine(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with corral.Engine(home=home, models_dir=folder, threads=1, context=512) as engine:
        yield engine


def look_up(engine, name="a"):
    return engine.resolver.look_up(name, trusted=True)


def trial(engine, name="a", *, save=False, **settings):
    return engine.resolver.for_trial(look_up(engine, name), NewSettings(settings, save=save))


def test_a_request_that_was_made_before_a_change_does_not_bring_the_old_settings_back(engine):
    plain = look_up(engine)
    engine.load("a", context=128)
    assert load_blocking(engine, plain).context == 128
    short = look_up(engine)
    engine.unload("a:latest")
    assert load_blocking(engine, short).context == 128
    assert eventually(lambda: not engine.status())
    assert look_up(engine).chosen == {}


def test_a_load_that_is_cancelled_at_its_very_end_leaves_nothing_even_with_earlier_settings(engine):
    engine.load("a", context=128)
    engine.unload("a")
    cancelled = SimpleQueue()

    def cancel_once_loaded(step):
        if step.action == "loading" and engine.status()[0].facts:  # The worker's reader waits for this call.
            engine.transport.cancel(load)
            cancelled.put(True)

    load = RequestHandle(trial(engine, context=128), None, lambda _: None, progress=cancel_once_loaded)
    engine.transport.submit(load)
    assert cancelled.get(timeout=60)
    assert eventually(lambda: not engine.status())
    assert look_up(engine).chosen == {}


def test_a_load_builds_on_what_was_saved_after_it_was_made(engine):
    second, third = trial(engine, keep_alive=60), trial(engine, save=True)
    engine.load("a", context=128, save=True)
    assert load_blocking(engine, second).context == 128
    load_blocking(engine, third)
    assert look_up(engine).chosen == look_up(engine).file.saved == {"context": 128, "keep_alive": 60}
    assert engine.transport.counters()["a"].loads == 1


def test_a_load_whose_settings_cannot_be_saved_changes_nothing(engine):
    (engine.catalog.home / "settings").write_text("")
    with pytest.raises(corral.DownloadError, match="cannot be saved"):
        engine.load("a", context=128, save=True)
    assert eventually(lambda: not engine.status())
    assert look_up(engine).chosen == {}


@pytest.mark.parametrize("is_unloaded", [False, True])
def test_an_evicted_model_comes_back_after_a_failed_load_unless_it_is_unloaded(engine, is_unloaded):
    scheduler = ModelScheduler(math.inf)
    dispatcher = Dispatcher(engine.resolver, scheduler, {})
    old = RequestHandle(look_up(engine), None, print)
    new, again = (RequestHandle(trial(engine, "b", context=128), None, print) for _ in range(2))
    dispatcher.arrive(old, 0)
    scheduler.schedule(0)
    dispatcher.leave(old, 1)
    dispatcher.arrive(new, 2)
    dispatcher.evicted(old.model.key, room_for=new.model.key)
    dispatcher.arrive(again, 2)
    dispatcher.leave(new, 3)
    assert dispatcher.waiting == [again]
    dispatcher.leave(again, 3)
    if is_unloaded:
        dispatcher.unload([old.resolved.identity], 4)
    assert [handle.resolved.file.name for handle in dispatcher.waiting] == ([] if is_unloaded else ["a"])
