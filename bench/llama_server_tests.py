"""Runs llama-server's own tests against Corral, with only the start of the server replaced.

The tests are written for models that they download. Here small local models stand in, so a test that fails against
Corral is run against llama-server too, and counts only if it passes there. The run fails on a difference that
`DIFFERENCES` does not explain, and on a reason that no longer explains any.

`llama_server_differences.py` lists the files that run, and the reason for each file and each test that does not.
"""

import argparse
import base64
import importlib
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
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import gguf
import httpx
import numpy as np
import platformdirs
import pytest

from bench.llama_server_differences import DIFFERENCES, LEFT_OUT, NOT_RUN, SUITES
from corral.catalog import Catalog
from tests import multimodal, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = {
    "ggml-org-dev/test-model-stories260K": SMOL,
    "ggml-org-dev/test-model-stories260K-infill": SMOL,
    "ggml-org-dev/stories15M_MOE": SMOL,
    "ggml-org-dev/bert-bge-small-GGUF": "sentence-transformers/all-MiniLM-L6-v2",
    "ggml-org-dev/jina-reranker-v1-tiny-en-GGUF": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
SMOL_WIDTH = 576
SEEING = "ggml-org-dev/tinygemma3-GGUF:Q8_0"
"""A tiny Gemma 3 and its projector, both with random weights, stand in for this."""
# Three of SmolLM2's control tokens serve to fill in the middle.
INFILL_TOKENS = [
    f"tokenizer.ggml.fim_{mark}_token_id=int:{id}" for mark, id in (("pre", 3), ("suf", 4), ("mid", 5))
]
# llama-server answers to any model's name, and the tests send these.
OTHER_NAMES = (
    "gpt-3.5-turbo",
    "gpt-3.5-turbo-instruct",
    "gpt-4.1",
    "davinci-002",
    "text-embedding-3-small",
    "test",
    "llama-2",
)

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
    files = {file.stem.removeprefix("test_") for file in folder.glob("unit/test_*.py")}
    if unlisted := files ^ {*SUITES, *NOT_RUN}:
        sys.exit(f"The files of tests are not those in SUITES and NOT_RUN: {', '.join(sorted(unlisted))}")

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
    utils: Any = importlib.import_module("utils")
    utils.download_file = lambda url: url  # A start puts a local file in the place of each.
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


class _Files(NamedTuple):
    """The local files that stand in for those of a test."""

    model: str
    overrides: list[str]
    projector: str | None
    adapters: list[str]
    draft: str | None


@pytest.fixture(scope="session")
def _stand_ins(tmp_path_factory: pytest.TempPathFactory) -> Callable[[Any], _Files]:
    folder, catalog = (
        tmp_path_factory.mktemp("files"),
        Catalog(Path(platformdirs.user_cache_dir("corral-tests"))),
    )
    seeing, projector = (
        tiny.write(folder / "seeing.gguf", "window"),
        multimodal.write_projector(folder / "eye.gguf"),
    )
    adapter = _write_adapter(folder / "adapter.gguf")

    def files_of(server: Any) -> _Files:
        if server.model_hf_repo == SEEING:
            server.n_ctx = 4096  # The stand-in has a token for each letter.
            return _Files(str(seeing), [], None if server.no_mmproj else str(projector), [], None)
        if server.model_hf_repo not in STAND_INS or server.model_file:
            pytest.skip("No local model stands in for this test's.")
        model = str(catalog.resolve(STAND_INS[server.model_hf_repo]).path)
        overrides = INFILL_TOKENS if server.model_hf_repo.endswith("-infill") else []
        adapters = [str(adapter) for _ in server.lora_files or ()]
        return _Files(model, overrides, None, adapters, server.model_draft and model)

    return files_of


def _write_adapter(path: Path) -> Path:
    """Write a LoRA adapter for SmolLM2 with random weights, which are large enough to change its words."""
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for layer, (half, shape) in product(range(8), {"a": (4, SMOL_WIDTH), "b": (SMOL_WIDTH, 4)}.items()):
        weights = rng.normal(0, 0.3, shape).astype(np.float32)
        writer.add_tensor(f"blk.{layer}.attn_output.weight.lora_{half}", weights)
    tiny.finish(writer)
    return path


def _local_image(name: str) -> str:
    """Stand in for the tests' `get_img_url`, so that neither they nor a server fetch anything."""
    if name.startswith("http"):
        pytest.skip("The test would have the server fetch from the internet.")
    if not name.startswith("IMG_"):
        return name
    data = base64.b64encode(multimodal.noise(int(name[-1]))).decode()
    return f"data:image/png;base64,{data}" if "_UR" in name else data


@pytest.fixture(autouse=True)
def _replace_start(
    _corral: "_Corral",
    _stand_ins: Callable[[Any], _Files],
    monkeypatch: pytest.MonkeyPatch,
    request: pytest.FixtureRequest,
) -> Any:
    utils: Any = sys.modules["utils"]
    start_peer = utils.ServerProcess.start
    monkeypatch.setattr(request.module, "get_img_url", _local_image, raising=False)

    def start(server: Any, timeout_seconds: int = 120) -> None:
        files, server.server_port = _stand_ins(server), _corral.port
        if not os.environ[_PEER_VARIABLE]:
            counts_cache = re.search("cache_n|cached_tokens", inspect.getsource(request.function))
            return _corral.start(server, files, cold=bool(counts_cache))
        local = {
            "model_file": files.model,
            "model_hf_repo": None,
            "model_hf_file": None,
            "offline": True,
            "override_kv": ",".join(files.overrides),
            "lora_files": files.adapters,
            "model_draft": files.draft,
            "n_threads": 1,
        }
        with monkeypatch.context() as patch:
            for name, value in local.items():
                patch.setattr(server, name, value)
            if files.projector:
                patch.setenv("LLAMA_ARG_MMPROJ", files.projector)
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
        self._flags: list[str] = []
        self._entries = ""

    def start(self, server: Any, files: _Files, *, cold: bool) -> None:
        """Serve `files` with the keys that stand for the flags of llama-server's `server`.

        With `cold`, the model is loaded afresh even if its keys are the last test's, so that nothing is cached.
        """
        template_file = server.chat_template_file and str(Path(server.chat_template_file).resolve())
        keys = {
            "model": files.model,
            "overrides": files.overrides,
            "mmproj": files.projector,
            "lora": files.adapters,
            "draft_model": files.draft,
            "n_draft": server.spec_draft_n_max,
            "keep_alive": server.sleep_idle_seconds,
            "embeddings": bool(files.projector and server.server_embeddings),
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
        flags = ["--default-model", name, *_access_flags(server)]
        # The scales that a test gives to adapters last as long as the server.
        restarts = flags != self._flags or bool(files.adapters)
        if entries == self._entries and not (cold or restarts):
            return
        models.write_text(entries)
        self._entries = ""
        if restarts:
            self.stop()
            command = [
                sys.executable,
                "-m",
                "corral",
                "serve",
                "--port",
                str(self.port),
                "--config-file",
                str(models),
            ]
            environment = os.environ | {"CORRAL_HOME": str(self._home)}
            self._process = subprocess.Popen([*command, *flags], env=environment)
            self._flags = [] if files.adapters else flags
            self._wait_until_healthy()
        key = {"x-api-key": server.api_key or ""}
        for action in ("load",) if restarts else ("unload", "load"):
            self._http.post(f"/corral/{action}", json={"model": name}, headers=key).raise_for_status()
        self._entries = entries

    def _wait_until_healthy(self) -> None:
        while self._process and self._process.poll() is None:
            with suppress(httpx.TransportError):
                if self._http.get("/health").is_success:
                    return
            time.sleep(0.1)
        self._flags = []
        raise RuntimeError("Corral did not start.")

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()


def _access_flags(server: Any) -> list[str]:
    """Return the flags for llama-server's key and origins. By default it lets every origin in."""
    flags = [f"--api-key={server.api_key}"] if server.api_key else []
    for origin in (server.cors_origins or "*").replace(" ", "").split(","):
        if origin != "localhost":
            flags += [f"--allow-origin={origin}", f"--allow-host={origin.rpartition('/')[2]}"]
    return flags


if __name__ == "__main__":
    main()
