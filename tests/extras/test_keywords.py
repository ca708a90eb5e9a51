"""Type checkers know the keywords of both engines. These tests run mypy, once, on programs that a user might write."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import corral
from scripts import keywords

ROOT = Path(__file__).parents[2]

PREAMBLE = """\
from pathlib import Path
from typing import Any, Unpack, assert_type

from pydantic import BaseModel

import corral


class Person(BaseModel):
    name: str


def weather(city: str) -> str:
    return city


effort: str = "low"
untyped: dict[str, Any] = {"top_k": 1}
"""

OPTIONS = [
    "temperature=0, top_p=0.9, seed=None",
    "max_completion_tokens=8, repetition_penalty=1.1",
    "stop='x'",
    "stop=['x', 'y'], stop_token_ids={1, 2}",
    "logit_bias={1: -1.5}, samplers='kpt', custom_token_bans='1,2', prediction={'content': 'x'}",
    "logit_bias=[['1', False]], sampler_order=[6, 0], dry_sequence_breakers='[]'",
    "adapters=[{'id': 0, 'scale': 0.5}], choices=('a', 'b')",
    "**untyped",
]
CHAT_OPTIONS = [
    "tools=[weather, {'name': 'time'}, corral.Tool(name='date')], tool_choice='weather'",
    "tools=[weather], tool_choice={'type': 'function', 'function': {'name': 'weather'}}",
    "reasoning_effort=effort, thinking_budget=0, chat_template_kwargs={'enable_thinking': False}",
]
SETTINGS = [
    "context=4096, n_gpu_layers=None, keep_alive='5m'",
    "cache_ram='8GB', cache_disk=0, image_bytes=2e6, grpc_timeout=30",
    "lora='a.gguf', lora_scale=0.5, mmproj=Path('p.gguf')",
    "lora=[Path('a.gguf'), 'b.gguf'], lora_scale='1,0.5'",
    "gpus=[0, 1], tensor_split='3,1', flash_attention='auto', cache_type_k='q8_0', overrides='a=int:1'",
]
HOSTING = ["memory='16GB', max_loaded=2, hang_timeout='2m', default_model=Path('m.gguf')"]

# Each call, with keywords that it must accept, and one that it must refuse for its value.
CALLS = {
    "corral.{kind}({keywords})": (SETTINGS + HOSTING, "context='long'"),
    "engine.load('m', {keywords})": (SETTINGS, "context='long'"),
    "engine.estimate('m', {keywords})": (SETTINGS, "cache_ram=[8]"),
    "engine.chat('m', 'a', {keywords})": (
        [*OPTIONS, *CHAT_OPTIONS, "n=2, json_schema={}"],
        "temperature='hot'",
    ),
    "engine.stream_chat('m', 'a', {keywords})": (OPTIONS + CHAT_OPTIONS, "tools=weather"),
    "engine.extract('m', 'a', Person, {keywords})": (OPTIONS + CHAT_OPTIONS, "max_tokens=1.5"),
    "engine.complete('m', 'a', {keywords})": ([*OPTIONS, "n=2, json_schema={}"], "stop=1"),
    "engine.stream_complete('m', 'a', {keywords})": (OPTIONS, "top_k='all'"),
    "engine.tokenize('m', 'a', {keywords})": (CHAT_OPTIONS, "reasoning_budget='short'"),
    "engine.transcribe('m', b'a', {keywords})": (["language='en', temperature=0"], "translate='yes'"),
}

# With --warn-unused-ignores, mypy fails if a line that is marked as wrong passes.
MISCELLANEOUS = """
engine = corral.Engine()
engine.complete("m", "a", tools=[weather])  # type: ignore[call-arg]
engine.chat("m", "a", context=64)  # type: ignore[call-arg]
engine.extract("m", "a", Person, n=2)  # type: ignore[call-arg]
engine.load("m", max_loaded=1)  # type: ignore[call-arg]
assert_type(engine.extract("m", "a", Person), Person)


def ask(question: str, **options: Unpack[corral.ChatKeywords]) -> str:
    return engine.chat("m", question, **options).text
"""


def program_for(kind):
    lines = [f"engine = corral.{kind}()"]
    for call, (accepted, wrong_type) in CALLS.items():
        marked = dict.fromkeys(accepted, "")
        marked |= {wrong_type: "  # type: ignore[arg-type]", "temprature=0": "  # type: ignore[call-arg]"}
        lines += [f"print({call.format(kind=kind, keywords=given)}){mark}" for given, mark in marked.items()]
    return PREAMBLE + "\n".join(lines) + "\n"


def examples():
    """Yield each page's examples of the Python API as one program, with the names that the docs assume."""
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        if code := "\n".join(block for block in blocks if re.search(r"\b(corral|engine)\.", block)):
            assumed = "import corral\nengine = corral.Engine()\nMODEL = 'm'\n"
            yield f"example_{page.stem.replace('-', '_')}", assumed + code


@pytest.fixture(scope="module")
def mypy_errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    programs = {f"user_{kind}": program_for(kind) for kind in ("Engine", "AsyncEngine")}
    programs |= {"user_miscellaneous": PREAMBLE + MISCELLANEOUS, **dict(examples())}
    for name, code in programs.items():
        (folder / f"{name}.py").write_text(code)
    flags = ["--config-file=", "--follow-imports=silent", "--warn-unused-ignores", "--check-untyped-defs"]
    run = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "."], cwd=folder, capture_output=True, text=True
    )
    assert re.search(rf"\b{len(programs)} source files", run.stdout), run.stdout + run.stderr
    return [line for line in run.stdout.splitlines() if ": error:" in line]


def test_the_typed_keywords_are_current():
    assert keywords.MODULE.read_text() == keywords.source(), "run scripts/keywords.py"


def test_mypy_accepts_right_keywords_and_refuses_wrong_ones(mypy_errors):
    assert [line for line in mypy_errors if not line.startswith("example_")] == []


def test_the_examples_in_the_docs_pass_mypy(mypy_errors):
    assert dict(examples())
    assert [line for line in mypy_errors if line.startswith("example_")] == []


@pytest.mark.parametrize(
    ("model", "accepted"),
    [
        (corral.Options, OPTIONS),
        (corral.ChatOptions, CHAT_OPTIONS),
        (corral.Settings, SETTINGS),
        (corral.Hosting, HOSTING),
    ],
)
def test_the_keywords_that_pass_mypy_are_valid_at_run_time(model, accepted):
    names = {}
    exec(PREAMBLE, names)
    for given in accepted:
        assert model.from_keywords(eval(f"dict({given})", names)).model_fields_set


def test_transcribe_takes_no_tenant(engine):
    with pytest.raises(corral.InvalidRequestError, match="no option 'tenant'"):
        engine.transcribe("m", b"a", tenant="another")
