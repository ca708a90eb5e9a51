"""Compares Corral's prompt with llama-server's, for each chat template in llama.cpp's source and each of `CASES`.

It fails on a difference that `REASONS` does not explain, and on a reason that no longer explains any.
"""

import argparse
import difflib
import json
import re
import shlex
import sys
import tempfile
import urllib.error
import urllib.request
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.server import OPENER, Server, system, user
from corral.chat.images.processor import ImageProcessor
from corral.chat.input_processor import InputProcessor
from corral.client.inputs import conversation
from corral.config.chat import ChatOptions
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat
from corral.llama.model import Model
from tests import tiny

Body = dict[str, Any]

REFUSED = "(refused)"
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city's name."},
            "days": {"type": "integer", "description": "How many days ahead."},
        },
        "required": ["city"],
    },
}
# Corral numbers a history's calls itself, and this is the id that it gives the first.
CALL_ID = "000000000"
CALL = {
    "id": CALL_ID,
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo", "days": 2}'},
}
ANSWER = {"role": "assistant", "content": "Hello."}
QUESTION = user("What is the weather in Oslo?")
CASES: dict[str, Body] = {
    "plain": {"messages": [system("Be brief."), user("Hi"), ANSWER, QUESTION]},
    "thinking on": {
        "messages": [user("Hi"), ANSWER | {"reasoning_content": "A greeting."}, QUESTION],
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "thinking off": {"messages": [QUESTION], "reasoning_effort": "none"},
    "tool loop": {
        "messages": [
            system("Be brief."),
            QUESTION,
            {"role": "assistant", "content": "", "reasoning_content": "A tool helps.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": CALL_ID, "name": "weather", "content": "Sunny."},
        ],
        "tools": [{"type": "function", "function": WEATHER}],
    },
}


@dataclass(frozen=True)
class Reason:
    """Why Corral's prompt differs from llama-server's, in some cases of some templates."""

    templates: str
    """A regular expression that is searched for in a template's name."""
    cases: tuple[str, ...]
    text: str

    def explains(self, template: str, case: str) -> bool:
        return case in self.cases and bool(re.search(self.templates, template))


OFF, TOOLS = ("thinking off",), ("tool loop",)
REASONS = [
    Reason(
        "Apertus|Hy3",
        ("plain", "thinking on", "tool loop"),
        "Reasoning is on by default. llama-server does not find that this template has any, and leaves it off.",
    ),
    Reason(
        "granite-3.3",
        ("thinking on",),
        "The template's switch is `thinking`, which llama-server does not set.",
    ),
    Reason(
        "Seed-OSS|Kimi-K3|MiniMax-M3|muse-spark",
        OFF,
        "The template has its own variable that turns reasoning off. llama-server does not set it.",
    ),
    Reason(
        "gpt-oss|llm-jp|muse-glimmer|K2-Horizon|Solar",
        OFF,
        "The template has no switch, so it gets its lowest effort, and any reasoning is closed at once. "
        "llama-server prints `none` as an effort, or leaves the default.",
    ),
    Reason(
        "SmolLM3|Qwen3-ASR|rwkv-world|gemma-2|Phi-3.5|LFM2-8B|LFM2.5-Instruct|granite-3.3",
        TOOLS,
        "The template writes no tool calls, so llama-server loses them or refuses. Corral uses its generic format.",
    ),
    Reason(
        "command-r-plus|GigaChat3-|LFM2.5|MiniMax-M3|functionary|muse|MiniCPM5|Inkling",
        TOOLS,
        "Corral has no tool call format for this template's syntax yet, and uses its generic one.",
    ),
    Reason(
        "R1-Distill|DeepSeek-V3.1|firefunction",
        TOOLS,
        "llama-server's prompt does not list the tools. Corral's does.",
    ),
    Reason(
        "moonshotai-Kimi-K2",
        TOOLS,
        "A call gets the id that the model itself writes, `functions.NAME:N`. llama-server shows the client's.",
    ),
    Reason(
        "Solar", TOOLS, "The template reads `reasoning`, which llama-server does not pass, so it loses that."
    ),
    Reason(
        "Devstral", ("thinking on",), "llama-server loses the text of an earlier answer that has reasoning."
    ),
    Reason(
        "Mistral-Nemo", TOOLS, "The template drops the system message after a tool result. Corral keeps it."
    ),
    Reason(
        "gemma-2",
        ("plain",),
        "A blank line joins the system message to the user's, and not one line break as in llama-server.",
    ),
    Reason(
        "translategemma",
        ("plain", "thinking on", "thinking off"),
        "A chat that names no languages is refused. llama-server translates it from English to English.",
    ),
]


class Peer(Server):
    """A llama-server that only renders prompts."""

    def first_request(self) -> None:
        OPENER.open(f"{self.url}/health").close()

    def prompt(self, body: Body) -> str:
        request = urllib.request.Request(f"{self.url}/apply-template", json.dumps(body).encode())
        try:
            with OPENER.open(request, timeout=60) as response:
                return str(json.load(response)["prompt"])
        except urllib.error.HTTPError:
            return REFUSED


def peer_prompts(peer: Path, model: Path, template: Path) -> dict[str, str]:
    """Start llama-server with a template, and return its prompt for each case."""
    words = [peer, "--chat-template-file", template, "-c", 256, "-t", 1, "--no-warmup"]
    server = Peer(
        shlex.join(map(str, words)) + " -m {model} --port {port}", model, str(model.parent), embeds=False
    )
    try:
        server.start()
    except RuntimeError:  # It exits if a template refuses its example chat.
        return dict.fromkeys(CASES, REFUSED)
    try:
        return {case: server.prompt(body) for case, body in CASES.items()}
    finally:
        server.stop()


def own_prompt(processor: InputProcessor, template: Path, body: Body) -> str:
    """Return what Corral's /apply-template would, without starting a worker for each template."""
    options = ChatOptions(**{key: value for key, value in body.items() if key != "messages"})
    chat = Chat(conversation(body["messages"]), options, template=template.read_text(encoding="utf-8"))
    try:
        return processor.render_text(chat)
    except InvalidRequestError:
        return REFUSED


def describe(theirs: str, ours: str) -> str:
    """Return the places where two prompts differ, one on each line."""
    old, new = (re.findall(r"\w+|\W", prompt) for prompt in (theirs, ours))
    groups = difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(6)
    spans = (
        ("".join(old[group[0][1] : group[-1][2]]), "".join(new[group[0][3] : group[-1][4]]))
        for group in groups
    )
    return "\n".join(f"    llama-server {before!r}\n    Corral       {after!r}" for before, after in spans)


def compare(peer: Path, templates: list[Path], *, verbose: bool) -> Counter[Reason | str]:
    """Print each unexplained difference. Return how many prompts were "equal", "unexplained", or had each reason."""
    outcomes: Counter[Reason | str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        model = Model(tiny.write(Path(folder, "tiny.gguf")))
        spec = LoadSpec([model.path], "chat", None, Path(folder), Settings())
        processor = InputProcessor(model, spec.settings, ImageProcessor(model, spec))
        for template in templates:
            for case, theirs in peer_prompts(peer, model.path, template).items():
                ours = own_prompt(processor, template, CASES[case])
                if ours == theirs:
                    outcomes["refused by both" if ours == REFUSED else "equal"] += 1
                    continue
                reason = next((reason for reason in REASONS if reason.explains(template.stem, case)), None)
                outcomes[reason or "unexplained"] += 1
                if verbose or not reason:
                    print(
                        f"{template.stem}, {case}: {reason.text if reason else 'UNEXPLAINED'}\n{describe(theirs, ours)}"
                    )
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", type=Path, default=Path(".peer/bin/llama-server"), help="llama-server's path"
    )
    parser.add_argument(
        "--templates",
        type=Path,
        default=Path(".peer/source/vendor/llama.cpp/models/templates"),
        help="a folder of .jinja files",
    )
    parser.add_argument("--only", default="", help="compare only the templates whose name holds this")
    parser.add_argument(
        "--verbose", action="store_true", help="also print the differences that have a reason"
    )
    args = parser.parse_args()
    templates = sorted(path for path in args.templates.glob("*.jinja") if args.only in path.stem)
    if not args.peer.is_file():
        parser.error(
            f"{args.peer} does not exist. Build it with `make .peer/bin/llama-server`, or give --peer."
        )
    if not templates:
        parser.error(f"{args.templates} holds no such template. Check --templates and --only.")
    outcomes = compare(args.peer.absolute(), templates, verbose=args.verbose)
    print(f"\n{len(templates)} templates, {outcomes.total()} prompts:")
    for outcome, count in outcomes.most_common():
        print(f"{count:5} {outcome.text if isinstance(outcome, Reason) else outcome}")
    unused = [] if args.only else [reason for reason in REASONS if reason not in outcomes]
    for reason in unused:
        print(f"This reason explains no difference any more: {reason.text}")
    return 1 if outcomes["unexplained"] or unused else 0


if __name__ == "__main__":
    sys.exit(main())
