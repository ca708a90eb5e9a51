import psutil
import pytest

import corral
from tests.processes import eventually


def test_an_estimate_is_what_the_load_then_chooses_and_changes_nothing(dense):
    others = set(psutil.Process().children())
    with corral.Engine(threads=1, context=512) as engine:
        forecast = engine.estimate(dense, context=256, kv_tokens=1024)
        assert engine.status() == []
        eventually(lambda: set(psutil.Process().children()) <= others)
        assert engine.load(dense).context == 512

        facts = engine.load(dense, context=256, kv_tokens=1024)
        assert (forecast.context, forecast.kv_tokens) == (facts.context, facts.kv_tokens) == (256, 1024)
        assert (forecast.memory.weights, forecast.memory.cache) == (facts.memory.weights, facts.memory.cache)

        with pytest.raises(corral.CorralError, match="no-such-device"):
            engine.estimate(dense, accelerator="no-such-device")
