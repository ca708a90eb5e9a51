"""Tests of what an external backend is sent, and of each way in which one can fail."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import corral
from corral.backends.external.convert import PromptConverter
from corral.core.requests import Chat, Generate
from tests.chat.test_images import FETCHING, site  # noqa: F401
from tests.extras.model_files import PEER, write_model_file
from tests.processes import eventually, has_ended


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("mirror", "whole", "crash", "refuse"):
        write_model_file(folder, name, "owner/weights", backend="peer", options=[name])
    write_model_file(folder, "hurried", "owner/weights", backend="peer", options=["whole"], grpc_timeout="2s")
    write_model_file(folder, "hang", "owner/weights", backend="peer", options=["hang"], grpc_timeout=1)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with corral.Engine(models_dir=folder, threads=1, external_grpc_backends=f"peer:{PEER}") as engine:
        yield engine


def mirrored(engine, model="mirror", prompt="Hi", **options):
    """Return what the test backend reports of the request that it got."""
    return json.loads(engine.complete(model, prompt, **options).text)


def test_settings_are_forwarded(engine, folder):
    (folder / "weights.bin").touch()
    (folder / "adapter.bin").touch()
    (folder / "full.yaml").write_text(
        "backend: peer\n"
        "parameters: {model: weights.bin, tokenizer: rwkv.json, batch: 64, rope_freq_base: 5000}\n"
        "context_size: 700\nf16: true\ncuda: true\ngpu_layers: 3\nmain_gpu: '1'\ntensor_split: 3/1\n"
        "type: Mamba\nquantization: awq\nvall-e: {audio_path: me.wav}\ntrust_remote_code: true\n"
        "lora_adapter: adapter.bin\nlora_base: base.bin\nlora_scale: 0.5\nn_draft: 4\n"
        "autogptq: {model_base_name: gptq-4bit, device: cpu, triton: true, use_fast_tokenizer: true}\n"
        "options: ['speaker:en', 'speed: 2', pitch: low]\n"
    )
    seen = mirrored(engine, "full")
    repeated = {"Threads": 1, "MainGPU": "1", "TensorSplit": "3,1", "RopeFreqBase": 5000}
    seen["load"].pop("Seed", None)
    assert seen["load"] == repeated | {
        "Model": "weights.bin", "ModelFile": str(folder / "weights.bin"), "ModelPath": str(folder),
        "Tokenizer": "rwkv.json", "NBatch": 64, "ContextSize": 700, "F16Memory": True, "CUDA": True,
        "NGPULayers": 3, "Type": "Mamba", "Quantization": "awq", "AudioPath": "me.wav", "TrustRemoteCode": True,
        "LoraAdapter": str(folder / "adapter.bin"), "LoraBase": "base.bin", "LoraScale": 0.5,
        "ModelBaseName": "gptq-4bit", "Device": "cpu", "UseTriton": True, "UseFastTokenizer": True,
        "Options": ["speaker:en", "speed: 2", "pitch:low"],
    }  # fmt: skip
    assert seen["predict"].items() >= (repeated | {"Batch": 64, "NDraft": 4, "F16KV": True}).items()


def test_options_are_forwarded_and_split_characters_joined(engine):
    options = {
        "max_tokens": 9,
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.25,
        "min_p": 0.125,
        "seed": 2**31 + 3,
    }
    options |= {"repeat_penalty": 1.5, "repeat_last_n": 9, "stop": "\0", "logit_bias": {5: -1}, "mirostat": 2}
    options |= {"negative_prompt": "no", "guidance_scale": 2, "n_keep": 3, "ignore_eos": True}
    reply = engine.complete("mirror", "Grüße 🦙", **options)
    assert json.loads(reply.text)["predict"] == {
        "Prompt": "Grüße 🦙", "Tokens": 9, "Temperature": 0.5, "TopK": 7, "TopP": 0.25, "MinP": 0.125, "Seed": 3,
        "Penalty": 1.5, "Repeat": 9, "StopPrompts": ["\0"], "LogitBias": '{"5": -1.0}', "Mirostat": 2,
        "MirostatTAU": 5, "MirostatETA": 0.1, "NegativePrompt": "no", "NegativePromptScale": 2, "NKeep": 3,
        "IgnoreEOS": True, "TypicalP": 1, "TailFreeSamplingZ": 1, "Threads": 1, "PromptCacheAll": True,
        "ModelIdentity": "owner/weights",
    }  # fmt: skip
    assert "counts no tokens" in reply.warning


def test_without_a_template_the_backend_gets_the_messages(engine):
    seen = json.loads(engine.chat("mirror", [{"role": "user", "content": ["See ", {"image": b"png"}]}]).text)
    assert seen["predict"].items() >= {"UseTokenizerTemplate": True, "Images": ["cG5n"]}.items()
    assert seen["predict"]["Messages"] == [{"role": "user", "content": "See "}]


def test_an_image_in_the_history_is_fetched_once(site):  # noqa: F811
    old = {"role": "user", "content": [{"image": f"{site.url}/cat"}]}
    converted, _ = PromptConverter(FETCHING).convert(Chat([old, {"role": "user", "content": "And?"}]))
    assert (converted.Images, site.asked) == (["Y2F0"], ["/cat"])


def test_the_backends_own_tool_calls_come_through(engine):
    reply = engine.chat("mirror", "Weather?", tools=[{"name": "weather"}])
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("weather", {"city": "Oslo"})]


def test_a_tool_call_that_was_demanded_and_not_made_is_reported(engine):
    reply = engine.chat("mirror", "Weather?", tools=[{"name": "silent"}], tool_choice="required")
    assert (reply.text, reply.warning) == (
        "<call>",
        "tool_choice demands a call, but the backend reported none.",
    )


@pytest.mark.parametrize(
    "option",
    [
        {"json_schema": {}},
        {"logprobs": 0},
        {"dry_multiplier": 1},
        {"min_tokens": 2},
        {"samplers": ["temperature"]},
        {"repeat_slope": 0.5, "repeat_penalty": 1.1},
        {"stop_token_ids": [2]},
        {"reasoning_effort": "low"},
    ],
    ids=min,
)
def test_an_option_without_a_field_is_refused_by_name(engine, option):
    with pytest.raises(corral.InvalidRequestError, match=f"cannot honour {next(iter(option))}"):
        engine.chat("mirror", "Hi", **option)


def test_a_backend_that_cannot_stream_gives_one_piece(engine):
    (delta, *_) = deltas = list(engine.stream_complete("whole", "Hi"))
    assert json.loads(delta.text)["predict"]["Prompt"] == "Hi"
    assert deltas[-1].finish_reason == "stop"


def test_a_missing_or_failing_rpc_costs_only_its_request(engine):
    pid = mirrored(engine)["pid"]
    with pytest.raises(corral.InvalidRequestError, match="peer has no Embedding call"):
        engine.embed("mirror", "Hi")
    with pytest.raises(corral.WorkerError, match=r"failed in PredictStream: .*out of memory"):
        engine.complete("mirror", "fail")
    assert mirrored(engine)["pid"] == pid


def test_a_backend_that_dies_fails_its_request_and_is_started_again(engine):
    pid = mirrored(engine)["pid"]
    with pytest.raises(corral.WorkerError, match="the backend peer died, exit status 7"):
        engine.complete("mirror", "die")
    assert mirrored(engine)["pid"] != pid


@pytest.mark.parametrize("megabytes", [5, 51], ids=["the backend's limit", "ours"])
def test_too_large_a_message_is_refused(engine, megabytes):
    with pytest.raises(corral.InvalidRequestError, match="too large for the backend peer"):
        engine.complete("mirror", "a" * megabytes * 2**20)


def test_a_backend_may_be_silent_while_it_computes_but_not_while_it_stands_still(engine, tmp_path):
    backend = psutil.Process(mirrored(engine, "hurried", "compute 3.5")["pid"])
    with pytest.raises(corral.WorkerError, match=r"peer gave no answer for 2 s; .* raise grpc_timeout"):
        engine.complete("hurried", f"await {tmp_path}/never")
    assert has_ended(backend)


def test_a_load_that_is_never_answered_ends(engine):
    with pytest.raises(corral.WorkerError, match="peer gave no answer for 1 s"):
        engine.load("hang")


def test_tenants_are_served_in_rotation(engine, tmp_path):
    requests = [Generate([f"await {tmp_path}/go"], corral.Options(), tenant=tenant) for tenant in "aaabb"]
    streams = [engine.events("whole", request) for request in requests]
    for stream in streams:
        next(stream)
    (tmp_path / "go").touch()
    order = [
        json.loads("".join(getattr(event, "text", "") for event in one))["call_number"] for one in streams
    ]
    assert [place - order[0] for place in order] == [0, 2, 4, 1, 3]


def test_a_stream_that_fails_midway_is_not_repeated_unstreamed(engine):
    with pytest.raises(corral.InvalidRequestError, match="no PredictStream call"):
        engine.complete("mirror", "give up")


def test_an_upload_goes_with_a_backend_that_dies(engine):
    with pytest.raises(corral.WorkerError, match=r"exit status 7: .*audio\.wav") as raised:
        engine.transcribe("mirror", b"RIFF", prompt="die")
    assert not Path(re.search(r"7: (.*)audio\.wav", str(raised.value))[1]).exists()


def test_a_backend_goes_with_a_worker_that_is_killed(engine):
    backend = psutil.Process(mirrored(engine, "whole")["pid"])
    backend.parent().kill()
    assert eventually(lambda: has_ended(backend))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("crash", r"ended as it started \(exit status 3: no CUDA here\)"),
        ("refuse", "owner/weights: no such weights"),
    ],
)
def test_a_load_that_fails_gives_the_backends_words(engine, model, cause):
    with pytest.raises(corral.ModelError, match=cause):
        engine.load(model)


@contextmanager
def running(address, unready_for=0):
    environment = os.environ | {"PEER_UNREADY_FOR": str(unready_for)}
    with subprocess.Popen([sys.executable, PEER, "--addr", address], env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def address():
    """An address where nothing listens. It stays bound, so that only gRPC, which shares ports, can take it."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_a_server_is_awaited_and_given_its_model_again_after_a_restart(folder, address, monkeypatch):
    monkeypatch.setenv("LOCALAI_GRPC_AUTH_TOKEN", "sesame")
    polling = {"grpc_attempts": 200, "grpc_attempts_sleep_time": 0.2, "hang_timeout": 2}
    with corral.Engine(models_dir=folder, external_grpc_backends=f"peer:{address}", **polling) as engine:
        with pytest.raises(
            corral.ModelError, match=r"not ready after 2 attempts, 0.2 s apart \(it does not answer"
        ):
            engine.load("mirror", grpc_attempts=2)
        with running(address, unready_for=15):
            assert mirrored(engine)["metadata"]["authorization"] == "Bearer sesame"
        assert eventually(lambda: not engine.status())
        with running(address) as server:
            assert mirrored(engine)["load"]["Model"] == "owner/weights"
            engine.unload("mirror")
            assert server.poll() is None


def test_a_target_that_is_nothing_is_named(folder):
    with (
        corral.Engine(models_dir=folder, external_grpc_backends=f"peer:{folder}/absent") as engine,
        pytest.raises(corral.ModelError, match="absent, which is no file and no host:port"),
    ):
        engine.load("mirror")
