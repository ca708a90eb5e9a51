from concurrent.futures import ThreadPoolExecutor

import pytest

import corral

PROMPT = "red green blue " * 8


def scores(engine, model, **options):
    reply = engine.complete(
        model, PROMPT, max_tokens=6, temperature=0, ignore_eos=True, logprobs=0, **options
    )
    return [entry.logprob for entry in reply.choices[0].logprobs], reply.usage.cached_tokens


def test_each_request_gets_its_own_scales_and_its_own_cache(engine, dense, loras):
    choices = [[{"id": 0, "scale": 0}], [{"id": 1, "scale": 0.5}], [], [{"id": 0}, {"id": 1}]]
    with corral.Engine(context=512, threads=1, lora=loras) as adapted:
        (off, half, loaded, same), cached = zip(
            *(scores(adapted, dense, lora=one) for one in choices), strict=True
        )
        assert off == pytest.approx(scores(engine, dense)[0], abs=0.01)
        assert off != pytest.approx(half, abs=0.01) and half != pytest.approx(loaded, abs=0.01)
        assert same == pytest.approx(loaded, abs=0.01)
        assert [count > 0 for count in cached] == [False, False, False, True]
        with ThreadPoolExecutor(8) as threads:
            together = threads.map(lambda one: scores(adapted, dense, lora=one)[0], choices * 2)
        for found, expected in zip(together, [off, half, loaded, same] * 2, strict=True):
            assert found == pytest.approx(expected, abs=0.01)
        with pytest.raises(corral.InvalidRequestError, match="no adapter 2: the model was loaded with 2"):
            scores(adapted, dense, lora=[{"id": 2}])
