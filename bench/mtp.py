"""Compares Corral's MTP drafts with llama-server's, on a tiny random model of each architecture that has a head.

llama-server drafts three tokens greedily at each step, and logs them. Corral is given the same prompt and the same
reply, and must draft the same tokens wherever llama-server's best one is not in a tie.
"""

import argparse
import json
import re
import shlex
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from bench.server import OPENER, Server
from corral.core.types import Floats
from corral.llama.model import Model
from corral.llama.mtp_context import MTPContext
from corral.llama.params import ContextSize
from tests import architectures, tiny

DRAFT_TOKENS, REPLY_TOKENS = 3, 40
# It is longer than a batch and than the tiny models' sliding window.
PROMPT = [tiny.FIRST_WORD + index * index % 23 for index in range(50)]
BATCH_TOKENS = 32
# Logits this close are a tie, since they differ in their last bits with the shape of a batch.
TIE = 0.01
# After a rejected draft, llama-server takes these back to a checkpoint, but leaves their head the hidden state of the
# rejected token. So only a new server's first draft is compared, for each of several prompts.
FIRST_DRAFT_ONLY = ("qwen3next",)
DRAFTED = re.compile(r"draft candidate +0, pos +(\d+): +(\d+)|generate_draft: id=\d+, #tokens=(\d+)")


class DraftingServer(Server):
    """A llama-server that has drafted nothing when it is ready."""

    def first_request(self) -> None:
        OPENER.open(f"{self.url}/health").close()


def peer_drafts(
    peer: str, model: Path, head: Path | None, prompt: list[int]
) -> tuple[list[int], dict[int, list[int]]]:
    """Return llama-server's prompt and reply, and each of its drafts by the number of computed tokens before it."""
    flags = f"-v -np 1 -c 512 -t 1 --spec-type draft-mtp --spec-draft-n-max {DRAFT_TOKENS}"
    flags += f" -md {shlex.quote(str(head))}" if head else ""
    with tempfile.TemporaryDirectory() as home:
        server = DraftingServer(f"{peer} -m {{model}} --port {{port}} {flags}", model, home, embeds=False)
        server.start()
        try:
            body = {"prompt": prompt, "n_predict": REPLY_TOKENS, "ignore_eos": True, "return_tokens": True}
            data = json.dumps(body | {"temperature": 0}).encode()
            with OPENER.open(urllib.request.Request(f"{server.url}/completion", data)) as response:
                reply = json.load(response)["tokens"]
        finally:
            server.stop()
        log = Path(home, "server.log").read_text(errors="replace")
    drafts: dict[int, list[int]] = {}
    draft: list[int] = []
    for depth, token, computed in DRAFTED.findall(log):
        if computed:
            drafts.setdefault(int(computed), draft)
        else:
            draft = [*draft[: int(depth)], int(token)]
    return prompt + reply, drafts


def margins(context: MTPContext, tokens: list[int], drafts: dict[int, list[int]]) -> Iterator[float]:
    """Yield, for each token that llama-server drafted, how far its logit is below that of Corral's choice."""
    context.truncate_kv(0, computed := 0)
    for length, draft in drafts.items():
        for start in range(computed, length, BATCH_TOKENS):
            context.add(0, start, tokens[start : min(start + BATCH_TOKENS, length)], outputs=1)
            context.decode()
        yield from _draft_along(context, tokens[length], draft)
        # Verify the draft and reject it, as the engine would. A recurrent model goes back by a checkpoint.
        checkpoint = context.save_state(0, partial_only=True)
        context.add(0, length, [tokens[length], *draft], outputs=1 + len(draft))
        context.decode()
        context.restore_state(0, checkpoint, partial_only=True)
        context.truncate_kv(0, computed := length)


def _draft_along(context: MTPContext, last_token: int, draft: list[int]) -> list[float]:
    found: list[float] = []

    def sample(_: int, logits: Floats) -> int | None:
        token = draft[len(found)]
        found.append(float(logits.max() - logits[token]))
        return token if len(found) < len(draft) else None

    context.draft({0: last_token}, sample)
    return found


def compare(peer: str, path: Path, head: Path | None) -> bool:
    """Print a line about one model, and return whether all drafts agree."""
    model = Model(path, load_mtp=not head)
    if model.architecture in FIRST_DRAFT_ONLY:
        runs = [peer_drafts(peer, path, head, PROMPT[:length]) for length in range(5, len(PROMPT), 3)]
        runs = [(tokens, {min(drafts): drafts[min(drafts)]}) for tokens, drafts in runs]
    else:
        runs = [peer_drafts(peer, path, head, PROMPT)]
    size = ContextSize(512, sequences=1, batch_tokens=BATCH_TOKENS, outputs=1 + DRAFT_TOKENS, threads=1)
    context = MTPContext(model, size, Model(head, load_mtp=True) if head else model)
    found = [margin for tokens, drafts in runs for margin in margins(context, tokens, drafts)]
    total = sum(len(draft) for _, drafts in runs for draft in drafts.values())
    equal, tied = found.count(0), sum(0 < margin < TIE for margin in found)
    print(
        f"{(head or path).stem:24} {total} draft tokens: {equal} equal, {tied} tied, {total - equal - tied} differ"
    )
    return equal + tied == total > REPLY_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=".peer/bin/llama-server", help="the llama-server program")
    parser.add_argument("architectures", nargs="*", default=[*architectures.WITH_MTP_BLOCK, "gemma4"])
    arguments = parser.parse_args()
    peer, agreed = shlex.quote(arguments.peer), []
    with tempfile.TemporaryDirectory() as folder:
        for arch in arguments.architectures:
            if arch in architectures.WITH_MTP_BLOCK:
                path = architectures.write(Path(folder, f"{arch}+mtp.gguf"), f"{arch}+mtp")
                agreed.append(compare(peer, path, None))
            agreed.append(compare(peer, *architectures.write_with_side_head(Path(folder), arch)))
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
