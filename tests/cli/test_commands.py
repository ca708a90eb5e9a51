"""The `corral` commands, run as real processes."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.cli.driving import chatting
from tests.processes import eventually, has_ended, workers_of
from tests.serving import CORRAL, serving

QUESTION = "What is the capital of France?"
SHORT = ["--temperature", "0", "--max-tokens", "12"]


def corral(*arguments, stdin=b""):
    done = subprocess.run([*CORRAL, *map(str, arguments)], input=stdin, capture_output=True, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "corral", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "serve" in done.stdout
    assert not imported & {
        "numpy",
        "llama_cpp",
        "fastapi",
        "huggingface_hub",
        "jinja2",
        "rich",
        "prompt_toolkit",
    }


@pytest.mark.parametrize(
    ("words", "piped"),
    [
        ([QUESTION], b""),
        ([], f"{QUESTION}\r\n".encode("utf-16")),
        (["capital of France?"], "What is the".encode("utf-8-sig")),
    ],
)
def test_run_answers_a_prompt_or_piped_input(smol, words, piped):
    status, out, err = corral("run", smol, *words, *SHORT, stdin=piped)
    assert (status, err) == (0, "")
    assert "Paris" in out


def test_run_continues_text_with_a_model_that_cannot_chat(real_model):
    status, out, _ = corral("run", real_model("distilbert/distilgpt2"), "The United States of", *SHORT)
    assert (status, out.split()[0]) == (0, "America")


def test_a_chat_has_history_and_ctrl_c_stops_only_the_reply(smol):
    with chatting(smol, "--temperature", "0") as terminal:
        terminal.ask("")
        terminal.ask("My name is Zephyrine. Say hello.\n")
        assert "Zephyrine" in terminal.ask("What is my name?\n")
        terminal.ask("/clear\n")
        terminal.ask("Write a very long story about a dog.\n", until=" the ")
        assert "Traceback" not in terminal.ask("\x03")
        terminal.ask("/set max_tokens 30\n")  # The model may go on with its story.
        assert "Zephyrine" not in terminal.ask("What is my name?\n")


def test_list_show_and_rm_on_files_of_ones_own(dense, tmp_path):
    (tmp_path / "good.gguf").write_bytes(dense.read_bytes())
    (tmp_path / "page.gguf").write_text("<html></html>")
    _, good, page = corral("list", "--models-dir", tmp_path)[1].splitlines()
    assert good.split()[:2] == ["good", "chat"]
    assert "HTML" in page
    assert "llama" in corral("show", "good", "--models-dir", tmp_path)[1]
    for name in ("good", tmp_path / "good.gguf"):
        status, _, err = corral("rm", name, "--models-dir", tmp_path)
        assert (status, (tmp_path / "good.gguf").exists()) == (1, True)
        assert "only" in err


def test_pull_then_list_then_rm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert corral("pull", name)[0] == 0
    assert corral("list")[1].splitlines()[1].split()[:2] == [name, "embedding"]
    assert "Deleted" in corral("rm", name)[1]
    assert "no models yet" in corral("list")[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "missing.gguf", "hi"], "missing.gguf"),
        (["run", "DENSE"], "no prompt"),
        (["run", "DENSE", "hi", "--top-p", "3"], "top_p"),
        (["run", "DENSE", "x" * 100, "--context", "32"], "32 tokens"),
        (["run"], "MODEL"),
        (["serve", "--port", "many"], "--port"),
        (["serve", "--port", "0", "missing.gguf"], "missing.gguf"),
        (["serve", "--context", "4096", "--kv-tokens", "512"], "does not fit"),
        (["list", "--models-dir", "nowhere"], "nowhere"),
        (["show", "nothing"], "nothing"),
        (["sevre"], "sevre"),
    ],
)
def test_a_mistake_is_one_line(dense, arguments, cause):
    status, out, err = corral(*(dense if word == "DENSE" else word for word in arguments))
    assert (status != 0, out, err.count("\n")) == (True, "", 1)
    assert cause in err


def test_every_command_finds_the_models_of_a_config_file(dense, tmp_path):
    (file := tmp_path / "all.yaml").write_text(f"- {{name: poet, model: {dense}}}")
    assert corral("list", "--config-file", file)[1].splitlines()[1].startswith("poet ")
    assert str(dense) in corral("show", "poet", "--config-file", file)[1]
    assert corral("run", "poet", "hi", *SHORT, "--config-file", file)[0] == 0


@pytest.mark.parametrize("command", [["run", "MODEL", "hi"], ["pipe", "-m", "MODEL"]])
def test_a_commands_own_defaults_yield_to_the_models_file(dense, tmp_path, command):
    (file := tmp_path / "wild.yaml").write_text(f"{{model: {dense}, temperature: 5, seed: 1, max_tokens: 8}}")
    words = [file if word == "MODEL" else word for word in command]
    stdin = b".app$hi\n.gen$\n" if "pipe" in words else b""
    plain, same, cool = (
        corral(*words, *flags, stdin=stdin)
        for flags in ([], ["--temperature", 5, "--max-tokens", 8], ["--temperature", 0.1])
    )
    assert plain == same != cool


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = corral("serve", "--port", taken.getsockname()[1])
    assert (status, err.count("\n")) == (1, 1)
    assert "in use" in err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_serve_reads_variables_and_stops_cleanly(dense, stop):
    with serving(dense, env=os.environ | {"CORRAL_CONTEXT": "64"}) as server:
        assert "64 tokens" in server.http.post("/v1/completions", json={"prompt": "x" * 99}).text
        (worker,) = workers_of(server.process.pid)
        server.process.send_signal(stop)
        assert server.process.wait(30) == 0
    assert eventually(lambda: has_ended(worker))


def test_the_cache_survives_a_restart_and_can_be_inspected_and_cleared(dense, tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_HOME", str(tmp_path))

    def cached_in_a_new_server():
        with serving(dense, "--cache-disk", "50MB") as server:
            usage = server.openai.completions.create(model="dense", prompt="x" * 299, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached_in_a_new_server(), cached_in_a_new_server()] == [0, 299]
    assert corral("cache")[1].splitlines()[1].split()[:2] == [str(dense), "2"]
    assert "Cleared" in corral("cache", "clear")[1]
    assert corral("cache")[1].startswith("0 B")
    assert cached_in_a_new_server() == 0
