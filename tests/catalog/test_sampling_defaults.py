"""A model's own sampling defaults: where they come from, and where they stand among the other defaults."""

import shutil

import gguf
import msgspec
import pytest

import corral
from corral.catalog import Catalog
from tests import tiny
from tests.catalog.checkpoints import edit_json
from tests.catalog.ggufs import write_gguf
from tests.serving import serving

SAME = {
    "top_k": 20, "top_p": 0.95, "min_p": 0.0, "xtc_probability": 0.1, "xtc_threshold": 0.3,
    "mirostat": 2, "mirostat_tau": 4.5, "mirostat_eta": 0.2,
}  # fmt: skip
KEYS = SAME | {
    "temp": 0.6,
    "penalty_repeat": 1.05,
    "penalty_last_n": 32,
    "sequence": "top_k;typ_p;temperature",
}
OPTIONS = SAME | {"temperature": 0.6, "repeat_penalty": 1.05, "repeat_last_n": 32}
OPTIONS |= {"samplers": ("top_k", "typical_p", "temperature")}


def write_model(path, **keys):
    return write_gguf(path, **{f"general.sampling.{key}": value for key, value in keys.items()})


def test_every_key_is_a_default_also_in_a_cached_listing(catalog, models, home):
    write_model(models / "model.gguf", **KEYS)
    assert catalog.find("model").defaults == catalog.list()[0].defaults == OPTIONS
    assert Catalog(home, [models]).list()[0].defaults == OPTIONS


def test_headers_that_an_earlier_release_cached_are_read_again(catalog, models, home):
    write_model(models / "model.gguf", temp=0.6)
    catalog.list()
    cache = msgspec.msgpack.decode((home / "headers.cache").read_bytes())
    for entry in cache["models"].values():
        del entry["summary"]["sampling"]
    (home / "headers.cache").write_bytes(msgspec.msgpack.encode(cache | {"format": 1}))
    assert Catalog(home, [models]).list()[0].defaults == {"temperature": 0.6}


def test_a_model_file_overrides_them_key_by_key(catalog, models):
    write_model(models / "model.gguf", temp=0.6, top_k=20)
    (models / "story.yaml").write_text("model: model.gguf\ntemperature: 1.1")
    assert catalog.find("story").defaults == {"temperature": 1.1, "top_k": 20}


@pytest.mark.parametrize(
    "bad",
    [
        {"top_p": 1.5},
        {"temp": float("nan")},
        {"temp": "warm"},
        {"mirostat": True},
        {"sequence": "top_k;magic"},
    ],
)
def test_a_bad_value_is_a_warning_and_the_others_hold(bad, catalog, models):
    write_model(models / "model.gguf", top_k=20, **bad)
    model = catalog.find("model")
    assert (model.defaults, len(model.warnings), "is left unused" in model.warnings[0]) == (
        {"top_k": 20},
        1,
        True,
    )


@pytest.mark.parametrize("suffix", ["", ":safetensors"])
def test_a_checkpoint_has_the_same_defaults_converted_or_not(suffix, catalog, checkpoint):
    given = SAME | {"temperature": 0.6, "repetition_penalty": 1.05, "sequence": KEYS["sequence"]}
    edit_json(checkpoint / "generation_config.json", **given | {"penalty_last_n": -1, "mirostat": [2]})
    model = catalog.resolve(f"{checkpoint}{suffix}")
    expected = {name: value for name, value in OPTIONS.items() if name != "mirostat"} | {"repeat_last_n": -1}
    assert (model.defaults, len(model.warnings), "mirostat, '[2]'" in model.warnings[0]) == (
        expected,
        1,
        True,
    )


def test_conversion_writes_llama_cpps_keys_and_types(catalog, checkpoint):
    edit_json(checkpoint / "generation_config.json", temperature=1, top_k=20)
    fields = gguf.GGUFReader(catalog.resolve(str(checkpoint)).path).fields
    written = {
        key: (field.types[0].name, field.contents()) for key, field in fields.items() if "sampling" in key
    }
    assert written == {
        gguf.Keys.General.SAMPLING_TEMP: ("FLOAT32", 1),
        gguf.Keys.General.SAMPLING_TOP_K: ("INT32", 20),
    }


def test_a_conversion_without_the_keys_takes_them_from_its_source_folder(catalog, checkpoint):
    edit_json(checkpoint / "generation_config.json", temperature=0.6)
    write_gguf(catalog.resolve(str(checkpoint)).path)
    assert catalog.find("tiny").defaults == {"temperature": 0.6}
    shutil.rmtree(checkpoint)
    assert catalog.find("tiny").defaults == {}


def test_they_apply_in_python_unless_the_request_says_otherwise(models, home):
    model = tiny.write(models / "greedy.gguf", temperature=0)
    with corral.Engine(home=home, threads=1, cache_disk=0) as engine:

        def reply(**options):
            return engine.complete(str(model), "Hi", max_tokens=16, ignore_eos=True, seed=1, **options).text

        assert reply() == reply(temperature=0) != reply(temperature=0.8)


def test_they_come_before_every_apis_own_defaults(models):
    chat = {"model": "greedy", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
    raw = {"model": "greedy", "prompt": "Hi"}
    requests = [
        ("/v1/chat/completions", chat, "choices"),
        ("/v1/completions", raw | {"max_tokens": 16}, "choices"),
        ("/v1/messages", chat, "content"),
        ("/api/generate", raw | {"stream": False, "options": {"num_predict": 16}}, "response"),
        ("/api/v1/generate", raw | {"max_length": 16}, "results"),
        ("/completion", raw | {"n_predict": 16}, "content"),
    ]
    with serving(tiny.write(models / "greedy.gguf", temperature=0), "--threads", 1) as server:
        # No request has a seed, so only greedy decoding gives the same reply twice.
        for route, body, key in requests:
            first, second = (server.http.post(route, json=body).json()[key] for _ in range(2))
            assert first == second, route
        assert server.http.get("/props").json()["default_generation_settings"]["params"]["temperature"] == 0
        shown = server.http.post("/api/show", json={"model": "greedy"}).json()
        assert shown["parameters"].split() == ["temperature", "0.0"]
