"""Tests of each model setting by its effect, on the real libllama."""

import math
import re
from pathlib import Path

import llama_cpp
import msgspec
import numpy as np
import pytest

from corral.config.model import GROUPS, ForwardedSettings, ObsoleteSettings, Settings
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.events import Delta, PoolingOutput
from corral.core.requests import Embed
from corral.llama import library
from tests import tiny
from tests.loading.steps import generate, steps, usage

YARN = {"rope_scaling": "yarn", "rope_freq_scale": 0.25}
LONG = "red green " * 12


def differ(first, second):
    return np.abs(first - second).max() > 1e-4


def test_a_name_belongs_to_one_setting_of_one_group():
    names = [name for group in GROUPS.values() for names in group.spellings().values() for name in names]
    assert sorted(names) == sorted({name for names in Settings.spellings().values() for name in names})
    assert all(names[0] == name for name, names in Settings.spellings().items())


def test_values_are_read_as_other_programs_write_them():
    theirs = Settings(contextsize="64", tensor_split="3/1", lora_adapter=Path("a"), flash_attention="auto")
    assert theirs.model_dump() == Settings(context=64, tensor_split=[3, 1], lora=["a"]).model_dump()


def test_only_paths_are_anchored(tmp_path):
    (tmp_path / "small.gguf").touch()
    settings = Settings(lora=["a", "/b"], draft_model="small.gguf", chat_template="{{ x }}").anchored(
        tmp_path
    )
    assert settings.lora == (str(tmp_path / "a"), "/b")
    assert (settings.draft_model, settings.chat_template) == (str(tmp_path / "small.gguf"), "{{ x }}")
    assert Settings(draft_model="owner/repo").anchored(tmp_path).draft_model == "owner/repo"


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"rope_freq_base": 500}),
        ({}, {"rope_freq_scale": 0.5}),
        ({"overrides": "llama.rope.scaling.type=str:none"}, {"rope_freq_scale": 0.5}),
        ({"overrides": "llama.rope.scaling.factor=float:2"}, {"rope_scaling": "none"}),
        ({"rope_freq_scale": 0.25}, {"rope_scaling": "yarn"}),
        (YARN, {"yarn_ext_factor": 0.5}),
        (YARN, {"yarn_attn_factor": 2}),
        (YARN, {"yarn_beta_fast": 200}),
        (YARN, {"yarn_beta_slow": 16}),
        (YARN, {"yarn_orig_ctx": 128}),
        ({}, {"rms_norm_eps": 0.1}),
        ({}, {"overrides": "llama.rope.freq_base=float:500"}),
        ({}, {"cache_type_k": "q4_0"}),
        ({}, {"cache_type_v": "q4_0"}),
    ],
)
def test_a_setting_changes_the_logits(logits, base, change):
    assert differ(logits(**base), logits(**base | change))


@pytest.mark.parametrize("kind", ["f32", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"])
def test_every_cache_type_stays_near_the_default(logits, kind):
    assert np.corrcoef(logits(), logits(cache_type_k=kind, cache_type_v=kind))[0, 1] > 0.95


def test_f16_and_flash_attention_decide_what_is_allocated(load):
    usual = load().facts.memory
    assert load(f16=False).facts.memory.cache == 2 * usual.cache
    assert load(flash_attention=False).facts.memory.compute > 2 * usual.compute


def test_automatic_rope_raises_the_base_only_past_the_trained_context(logits):
    base = 10_000 ** (math.log(16384 / math.tau) / math.log(4096 / math.tau))
    assert not differ(logits(auto_rope=True, context=16384), logits(rope_freq_base=base))
    assert not differ(logits(auto_rope=True, context=4096), logits())
    odd = {"overrides": "llama.rope.freq_base=float:20000", "context": 16384}
    assert not differ(logits(auto_rope=True, **odd), logits(**odd))


def test_a_rope_scale_stretches_the_default_context(load):
    assert load(context=None, rope_freq_scale=0.5).facts.context == 8192


def test_ngqa_corrects_a_file_that_miscounts_its_heads(logits, tmp_path):
    wrong = tiny.write(tmp_path / "wrong.gguf", metadata={"attention.head_count_kv": 1})
    with pytest.raises(ModelError, match="wrong shape"):
        logits(wrong)
    assert not differ(logits(wrong, ngqa=1), logits())


def test_adapters_apply_at_their_scales(logits, loras):
    first = logits(lora=loras[0])
    assert differ(first, logits())
    assert differ(first, logits(lora=loras[0], lora_scale=0.5))
    assert differ(first, logits(lora=loras))
    assert not differ(first, logits(lora=loras, lora_scale="1,0"))
    assert not differ(logits(), logits(lora=loras, lora_scale=0))


@pytest.mark.parametrize("mmap", [True, False])
def test_weights_are_mapped_or_read(load, tmp_path, mmap):
    path = tiny.write(tmp_path / "own.gguf")
    load(path, mmap=mmap)
    assert (str(path) in Path("/proc/self/maps").read_text()) == mmap


def test_mlock_locks_the_weights_or_says_why_not(load, caplog):
    def locked():
        return int(re.findall(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    before = locked()
    load(mlock=True)
    assert (locked() > before) != ("ulimit -l" in caplog.text)


def test_threads_can_change_and_batch_threads_stay(load):
    def threads(backend):
        handles = [context.handle for context in backend._contexts]
        return {(llama_cpp.llama_n_threads(one), llama_cpp.llama_n_threads_batch(one)) for one in handles}

    plain, apart = load(), load(batch_threads=3)
    assert (threads(plain), threads(apart)) == ({(1, 1)}, {(1, 3)})
    plain.set_threads(2)
    apart.set_threads(2)
    assert (threads(plain), threads(apart)) == ({(2, 2)}, {(2, 3)})


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_batch_tokens_bounds_a_step(load, tiny_models, kind):
    request = generate([tiny.FIRST_WORD] * 80, max_tokens=1)
    assert len(steps(load(tiny_models[kind], batch_tokens=8), request)) >= 10
    assert len(steps(load(tiny_models[kind]), request)) < 5


@pytest.mark.parametrize(("parallel", "most"), [(1, 1), (2, 2), (None, 3)])
def test_parallel_bounds_the_requests_in_a_step(load, parallel, most):
    found = steps(load(parallel=parallel), *(generate(text, max_tokens=20) for text in "abc"))
    assert max(len({number for number, _ in step}) for step in found) == most


def test_n_draft_bounds_the_draft_tokens_of_a_step(load):
    def most_in_a_step(backend):
        backend._core._runner.costs.seconds = lambda _: 1  # Drafts pay, however long the steps really take.
        found = [step for _ in range(4) for step in steps(backend, generate("a", max_tokens=100, logprobs=0))]
        return max(sum(len(getattr(event, "logprobs", ())) for _, event in step) for step in found)

    assert most_in_a_step(load(n_draft=2)) <= 3 < most_in_a_step(load())


def test_a_language_model_embeds_while_it_generates_when_allowed(load):
    def vector(backend, *others):
        events = [event for step in steps(backend, Embed([LONG]), *others) for _, event in step]
        return np.frombuffer(
            next(event for event in events if isinstance(event, PoolingOutput)).values, np.float32
        )

    with pytest.raises(InvalidRequestError, match="only generates"):
        load().prepare(Embed(["a"]))
    mean = vector(load(embeddings=True), generate("a"))
    assert mean.shape == (tiny.WIDTH,)
    assert not differ(mean, vector(load(embeddings=True, pooling="mean")))
    assert differ(mean, vector(load(embeddings=True, pooling="last")))


def test_debug_passes_on_the_librarys_log(load, caplog):
    load()
    assert not caplog.text
    try:
        load(debug=True)
    finally:
        library.echo_log(False)
    assert "llama.cpp: llama_context: n_ctx " in caplog.text


def restarted(load, **settings):
    """Load the model afresh, run one request, save the cache, and return the request's cached tokens."""
    backend = load(**settings)
    cached = usage(backend, generate(LONG)).cached_tokens
    backend.loop.close()
    return cached


def test_a_stored_state_is_reused_only_under_settings_that_shape_it_alike(load, loras):
    shaping = [{}, {"lora": loras[0]}, {"lora": loras[0], "lora_scale": 2}, {"lora": loras[1]}, YARN]
    shaping += [{"cache_type_k": "q8_0"}, {"flash_attention": False}, {"yarn_attn_factor": 2}]
    assert not any(restarted(load, **settings) for settings in shaping)
    assert all(restarted(load, mmap=True, **settings) for settings in shaping)


@pytest.mark.parametrize("replies_too", [True, False])
def test_prompt_cache_all_decides_whether_a_reply_survives_a_restart(load, replies_too):
    backend = load(prompt_cache_all=replies_too)
    prompt = [tiny.FIRST_WORD] * 70
    request = msgspec.structs.replace(generate(prompt, max_tokens=80), return_token_ids=True)
    events = [event for step in steps(backend, request) for _, event in step]
    reply = [token for event in events if isinstance(event, Delta) for token in event.tokens]
    assert len(reply) == 80
    backend.loop.close()
    cached = usage(load(prompt_cache_all=replies_too), generate(prompt + reply)).cached_tokens
    assert cached > 140 if replies_too else 0 < cached <= 70


def test_a_read_only_cache_is_used_and_never_changed(load, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "own").rglob("*")}

    own = {"prompt_cache_path": tmp_path / "own"}
    assert not restarted(load, **own, prompt_cache_ro=True)
    assert not restarted(load, **own)
    (next(path for path in files() if path.is_dir()) / f"{'0' * 64}.kv").write_text("torn")
    before, backend = files(), load(**own, prompt_cache_ro=True)
    assert usage(backend, generate(LONG + "blue")).cached_tokens
    backend.loop.close()
    assert files() == before
    assert not (tmp_path / "cache").exists()


def test_another_programs_cache_file_is_left_alone(load, tmp_path, caplog):
    (theirs := tmp_path / "state.bin").write_text("theirs")
    assert [bool(restarted(load, prompt_cache_path=theirs)) for _ in range(2)] == [False, True]
    assert theirs.read_text() == "theirs"
    assert "state.bin.corral" in caplog.text


def test_every_forwarded_and_obsolete_setting_is_reported(load, caplog):
    names = [*ForwardedSettings.model_fields, *ObsoleteSettings.model_fields]
    load(**dict.fromkeys(names, "1"))
    assert [message.split()[0] for message in caplog.messages] == names


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        (
            "dense",
            {"gpu_layers": 9, "low_vram": True, "accelerator": "cpu"},
            "gpu_layers, low_vram do nothing",
        ),
        ("dense", {"accelerator": "abacus,auto"}, "no abacus device, so "),
        ("dense", {"yarn_beta_fast": 8}, "rope_scaling is not yarn"),
        ("dense", {"pooling": "last"}, "embeddings is off"),
        ("dense", {"overrides": "llama.no_such=int:1"}, "llama.no_such does nothing"),
        ("recurrent", {"rope_freq_base": 500}, "has no RoPE"),
        ("window", {"context_shift": True}, "cannot be shifted"),
    ],
)
def test_a_setting_without_effect_is_reported(load, tiny_models, caplog, kind, settings, words):
    load(tiny_models[kind], **settings)
    assert [words in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"overrides": "a=b"}, "not key=type:value"),
        ({"overrides": "a=int:1.5"}, "is no int"),
        ({"overrides": "a=float:nan"}, "is no float"),
        ({"overrides": "a=str:" + "x" * 128}, "127 bytes"),
        ({"overrides": "tokenizer.ggml.add_bos_token=int:1"}, "Write it as bool"),
        ({"overrides": "llama.block_count=int:0"}, "GGML_ASSERT.*Check that overrides"),
        ({"ngqa": 3}, "does not divide"),
        ({"cache_type_k": "q3"}, "cache_type_k"),
        ({"cache_type_v": "q8_0", "flash_attention": False}, "needs flash_attention"),
        ({"lora": "/no/such"}, "adapter /no/such cannot be read"),
        ({"lora": __file__}, "must be a GGUF LoRA"),
        ({"lora": "a", "lora_scale": [1, 2]}, "2 values for 1"),
        ({"reranking": True}, "no classifier"),
        ({"accelerator": "abacus"}, "no abacus device. Set accelerator to cpu"),
    ],
)
def test_a_bad_value_is_a_clear_error(load, settings, words):
    with pytest.raises((InvalidRequestError, ModelError), match=words):
        load(**settings)


def test_an_adapter_for_another_architecture_is_refused(load, tiny_models, loras):
    with pytest.raises(ModelError, match="arch mismatch"):
        load(tiny_models["window"], lora=loras[0])


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"context": 4096}, False),
        ({"context": 8192}, True),
        ({"context": 8192, "rope_freq_scale": 0.5}, False),
        ({"context": 8200, "rope_freq_scale": 0.5}, True),
        ({"context": 8192, "auto_rope": True}, False),
    ],
)
def test_a_context_length_beyond_the_models_own_gets_a_warning(load, caplog, settings, warns):
    load(**settings)
    assert ("is fit for" in caplog.text) == warns
