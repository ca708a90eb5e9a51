import psutil
import pytest

import corral
from tests.processes import eventually


def test_an_estimate_is_what_the_load_then_chooses_and_changes_nothing(dense):
    others = set(psutil.Process().children())
    with corral.Engine(threads=1, context=512) as engine:
        forecast = engine.estimate(dense, context=256, kv_tokens=1024)
        assert engine.status() == []
        assert eventually(lambda: set(psutil.Process().children()) <= others)
        assert engine.load(dense).context == 512

        facts = engine.load(dense, context=256, kv_tokens=1024)
        assert (forecast.context, forecast.kv_tokens) == (facts.context, facts.kv_tokens) == (256, 1024)
        assert (forecast.memory.weights, forecast.memory.cache) == (facts.memory.weights, facts.memory.cache)

        with pytest.raises(corral.CorralError, match="no-such-device"):
            engine.estimate(dense, accelerator="no-such-device")


def test_a_refused_estimate_names_the_model_as_its_caller_did(folder):
    with (
        corral.Engine(models_dir=folder) as engine,
        pytest.raises(corral.ModelError, match=r"^a has no classifier"),
    ):
        engine.estimate("a", reranking=True)


def test_an_estimate_warns_as_the_load_does_and_an_embedder_has_no_slots_to_lower(embedder, engine):
    settings = {"parallel": 4, "context": 9999}
    warnings = engine.estimate(embedder, **settings).warnings
    assert [line.partition(":")[0] for line in warnings] == [
        "parallel does nothing here",
        "context is lowered from 9999 to 512",
    ]
    assert engine.load(embedder, **settings).warnings == warnings
    engine.unload(embedder)
