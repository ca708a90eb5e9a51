"""Runs llama-server's own tests against Corral, with only the start of the server replaced.

The tests are written for models that they download. Here small local models stand in, so a test that fails against
Corral is run against llama-server too, and counts only if it passes there. The run fails on a difference that
`DIFFERENCES` does not explain, and on a reason that no longer explains any.

The tests of `SUITES` talk only to the server under test. The other files download from the internet, probe other
addresses, or are about what Corral does not offer, such as slots, routers, proxies and speech. They are never loaded.
"""

import argparse
import inspect
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import types
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import httpx
import platformdirs
import pytest

from corral.catalog import Catalog

SUITES = (
    *("basic", "chat_completion", "compat_anthropic", "compat_oai_responses", "completion", "ctx_shift"),
    *("embedding", "ignore_eos", "infill", "rerank", "template", "tokenize", "tool_call"),
)
LEFT_OUT = (
    "test_anthropic_vision_base64_with_multimodal_model",  # It downloads an image.
    "test_server_multiple_addresses",  # It listens on further addresses.
    "test_pinned_request_on_busy_slot",  # It generates for minutes, to test the addressing of slots.
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = {
    "ggml-org-dev/test-model-stories260K": SMOL,
    "ggml-org-dev/test-model-stories260K-infill": SMOL,
    "ggml-org-dev/bert-bge-small-GGUF": "sentence-transformers/all-MiniLM-L6-v2",
    "ggml-org-dev/jina-reranker-v1-tiny-en-GGUF": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
# Three of SmolLM2's control tokens serve to fill in the middle.
INFILL_TOKENS = [
    f"tokenizer.ggml.fim_{mark}_token_id=int:{id}" for mark, id in (("pre", 3), ("suf", 4), ("mid", 5))
]
# llama-server answers to any model's name, and the tests send these.
OTHER_NAMES = (
    "gpt-3.5-turbo-instruct",
    "gpt-4.1",
    "davinci-002",
    "text-embedding-3-small",
    "test",
    "llama-2",
)

DIFFERENCES: dict[str, tuple[str, ...]] = {
    "Embeddings take no token ids, which OpenAI's clients make with another tokenizer.": (
        "test_embedding_mixed_input*",
    ),
    "An input gets one pooled vector, and never one for each token.": ("test_embedding_pooling_none*",),
    "Too long an input is refused in OpenAI's words, which its clients look for.": (
        "test_embedding_error_prompt_too_long",
        "test_context_size_exceeded*",
    ),
    "The test reads llama-server's log.": ("test_rerank_skips_prompt_cache*",),
    "/models lists every name that a request may use, without aliases, tags or events.": (
        "test_server_model*",
    ),
    "Clients cannot address slots.": ("test_server_slots", "test_cancel_request"),
    "A template gets the nearest effort that it takes, so it refuses none.": (
        "test_reasoning_effort_rejected_by_template",
    ),
    "A stream may have a chunk with empty content, as OpenAI's has.": (
        "test_completion_without_tool_call_fast*STREAMED*",
        "test_chat_completion_with_timings_per_token",
        "test_logprobs_stream",
    ),
    "Deferred tools are offered at once, so that the prompt's start never changes.": (
        "test_deferred_tool_reference",
    ),
    "A reply has no __verbose. /apply-template shows the prompt.": (
        "test_chat_template_assistant_prefill*",
        "test_chat_template_continue_final_message_vllm_compat",
        "test_verbose_debug",
    ),
    "Of llama.cpp's built-in templates, there is only chatml.": (
        "test_apply_chat_template",
        "test_chat_template_continue_final_message_mutual_exclusion",
    ),
    "A history may end in two messages of the assistant.": ("test_invalid_chat_completion_req?messages7?",),
    "There is no return_progress or post_sampling_probs.": (
        "test_return_progress*",
        "test_responses_stream_with_llama_telemetry",
        "test_n_probs_post_*",
    ),
    "A seed draws other tokens than llama-server's. With this one, the stand-in ends its reply at once.": (
        "test_completion_parallel_slots*",
    ),
    "ignore_eos is reported by its name, and not as a logit_bias.": ("test_ignore_eos_populates_logit_bias",),
    "A constraint decides where its reply ends, so ignore_eos is no error beside it.": (
        "test_ignore_eos_with_grammar_rejected*",
    ),
    "A new image for a text model is a 400. Clients would repeat a request that gets a 500.": (
        "test_anthropic_tool_result_with_image",
        "test_anthropic_vision_format_accepted",
    ),
    "An empty list of messages is refused.": ("test_anthropic_empty_messages",),
    "Reasoning is off by default in Anthropic's API and on in OpenAI's, so their prompts differ.": (
        "test_anthropic_tool_reference",
    ),
}
"""Each reason for a difference, with the patterns of the tests that it explains."""

_PEER_VARIABLE = "LLAMA_SERVER_BIN_PATH"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"some of {', '.join(SUITES)}")
    parser.add_argument(
        "--source", type=Path, default=Path(".peer/source/vendor/llama.cpp"), help="llama.cpp's source"
    )
    parser.add_argument("--peer", type=Path, default=Path(".peer/bin/llama-server"))
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"{min(unknown)} is not among the suites that can run here")
    folder = arguments.source.resolve() / "tools/server/tests"

    ours = run(folder, [f"unit/test_{suite}.py" for suite in arguments.suites])
    failed = [test for test, (outcome, _) in ours.items() if outcome == "failed"]
    theirs = run(folder, failed, arguments.peer.resolve()) if failed else {}
    differing = [test for test in failed if theirs[test][0] == "passed"]
    reasons = {
        test: next(
            (
                why
                for why, patterns in DIFFERENCES.items()
                if any(fnmatchcase(test, f"*::{one}") for one in patterns)
            ),
            None,
        )
        for test in differing
    }
    outcomes = [outcome for outcome, _ in ours.values()]
    print(f"{outcomes.count('passed')} passed, and {outcomes.count('skipped')} were skipped.")
    print(f"{len(failed) - len(differing)} fail against llama-server too, with these models.")
    for why in DIFFERENCES:
        print(f"{list(reasons.values()).count(why):4} {why}")
    problems = [f"Unexplained: {test}: {ours[test][1]}" for test, why in reasons.items() if not why]
    if set(arguments.suites) == set(SUITES):
        problems += [f"Explains nothing: {why}" for why in DIFFERENCES if why not in reasons.values()]
    if problems:
        sys.exit("\n".join(problems))


def run(folder: Path, tests: list[str], peer: Path | None = None) -> dict[str, tuple[str, str]]:
    """Run tests against Corral or the `peer`, and return the outcome and the message of each."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "SLOW_TESTS": "0", _PEER_VARIABLE: str(peer or "")}
    environment["HF_HUB_OFFLINE"] = "1"
    paths = [Path(__file__).resolve().parents[1], folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        flags = [
            "--noconftest",
            "-p",
            "bench.llama_server_tests",
            "-p",
            "no:cacheprovider",
            "-q",
            "--tb=no",
            "-rN",
            "--timeout=60",  # The tests' own limit is ten minutes, and a stream has none.
        ]
        flags += [
            "-m",
            "not slow and not heavy",
            "-k",
            f"not ({' or '.join(LEFT_OUT)})",
            f"--junitxml={report}",
        ]
        finished = subprocess.run(
            [sys.executable, "-m", "pytest", *flags, *tests],
            cwd=folder,
            env=environment,
        )
        if finished.returncode > 1:
            sys.exit("pytest could not run the tests.")
        return dict(map(_outcome, ElementTree.parse(report).iter("testcase")))


def _outcome(case: ElementTree.Element) -> tuple[str, tuple[str, str]]:
    test = f"{case.attrib['classname'].replace('.', '/')}.py::{case.attrib['name']}"
    for fault in (*case.iter("failure"), *case.iter("error")):
        return test, ("failed", " ".join(fault.attrib["message"].split())[:200])
    return test, ("passed" if case.find("skipped") is None else "skipped", "")


# The rest of this module is the plugin that pytest loads in place of the tests' own conftest.py.


def pytest_configure() -> None:
    sys.modules["wget"] = types.ModuleType("wget")  # The tests' helpers import it, to download.
    sys.addaudithook(_refuse_other_hosts)


def _refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    """Fail a test that looks up another host. Its clients look up even an address before they connect."""
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise RuntimeError(f"The test reaches for {arguments[0]}. Add it to LEFT_OUT.")


@pytest.fixture(scope="session")
def _corral(tmp_path_factory: pytest.TempPathFactory) -> Any:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ["PORT"] = str(port := probe.getsockname()[1])
    yield (server := _Corral(tmp_path_factory.mktemp("corral"), port))
    server.stop()


@pytest.fixture(autouse=True)
def _replace_start(
    _corral: "_Corral", monkeypatch: pytest.MonkeyPatch, request: pytest.FixtureRequest
) -> Any:
    utils: Any = sys.modules["utils"]
    start_peer, catalog = (
        utils.ServerProcess.start,
        Catalog(Path(platformdirs.user_cache_dir("corral-tests"))),
    )

    def start(server: Any, timeout_seconds: int = 120) -> None:
        if server.model_hf_repo not in STAND_INS or server.model_file:
            pytest.skip("No local model stands in for this test's.")
        model = catalog.resolve(STAND_INS[server.model_hf_repo]).path
        overrides = INFILL_TOKENS if server.model_hf_repo.endswith("-infill") else []
        server.server_port = _corral.port
        if not os.environ[_PEER_VARIABLE]:
            counts_cache = re.search("cache_n|cached_tokens", inspect.getsource(request.function))
            return _corral.start(server, model, overrides, cold=bool(counts_cache))
        with monkeypatch.context() as patch:
            local = {"model_file": str(model), "model_hf_repo": None, "model_hf_file": None, "offline": True}
            for name, value in (local | {"override_kv": ",".join(overrides), "n_threads": 1}).items():
                patch.setattr(server, name, value)
            return start_peer(server, timeout_seconds)

    monkeypatch.setattr(utils.ServerProcess, "start", start)
    yield
    for server in set(utils.server_instances):
        server.stop()


class _Corral:
    """One Corral for all tests. Each start writes its model file."""

    def __init__(self, home: Path, port: int) -> None:
        self.port, self._home = port, home
        self._http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        self._process: subprocess.Popen[bytes] | None = None
        self._name, self._entries = "", ""

    def start(self, server: Any, model: Path, overrides: list[str], *, cold: bool) -> None:
        """Serve `model` with the keys that stand for the flags of llama-server's `server`.

        With `cold`, the model is loaded afresh even if its keys are the last test's, so that nothing is cached.
        """
        template_file = server.chat_template_file and str(Path(server.chat_template_file).resolve())
        keys = {
            "model": str(model),
            "overrides": overrides,
            "threads": 1,
            "cache_disk": 0,
            "context": server.n_ctx and server.n_ctx // (1 if server.kv_unified else server.n_slots or 1),
            "parallel": server.n_slots,
            "pooling": server.pooling,
            "chat_template": template_file or server.chat_template,
            "context_shift": server.enable_ctx_shift,
            "seed": server.seed,
            "temperature": server.temperature,
            "max_tokens": server.n_predict,
            "stop": server.reverse_prompt,
            "chat_template_kwargs": {"on": {"enable_thinking": True}, "off": {"enable_thinking": False}}.get(
                server.reasoning
            ),
        }
        name = (server.model_alias or "model").split(",")[0]
        models = self._home / "models.yaml"
        entries = json.dumps([keys | {"name": one} for one in dict.fromkeys([name, *OTHER_NAMES])])
        if entries == self._entries and not cold:
            return
        models.write_text(entries)
        self._entries = ""
        if name != self._name:
            self.stop()
            command = [
                sys.executable,
                "-m",
                "corral",
                "serve",
                "--port",
                str(self.port),
                "--default-model",
                name,
            ]
            environment = os.environ | {"CORRAL_HOME": str(self._home)}
            self._process, self._name = (
                subprocess.Popen([*command, "--config-file", models], env=environment),
                name,
            )
            self._wait_until_healthy()
        for action in ("unload", "load"):
            self._http.post(f"/corral/{action}", json={"model": name}).raise_for_status()
        self._entries = entries

    def _wait_until_healthy(self) -> None:
        while self._process and self._process.poll() is None:
            with suppress(httpx.TransportError):
                if self._http.get("/health").is_success:
                    return
            time.sleep(0.1)
        self._name = ""
        raise RuntimeError("Corral did not start.")

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()


if __name__ == "__main__":
    main()
