"""The keys of a `.kcpps` file that set nothing about a model here, and why."""

import re
from functools import lru_cache

_REASONS = {
    "host": "a model's file never opens the server to the network; give `corral serve` a --host",
    "ssl multiuser ratelimit maxrequestsize quiet": "Corral's server does not take it from a model's file",
    r"sd\w+ tts\w+ music\w+ whisper\w+ embeddings\w+": "a file describes one language model",
    r"horde\w+ admin\w* \w*rpc\w* multiplayer websearch mcpfile preloadstory savedatafile routermode autoswapmode": (
        "Corral lacks these services of KoboldCpp"
    ),
    "prompt promptlimit cli nomodel singleinstance ignoremissing downloaddir unpack analyze export\\w+ version": (
        "Corral does not have KoboldCpp's launcher"
    ),
    "failsafe": "the instruction sets are chosen when llama.cpp is built",
    r"autofit\w* smartcache nofastforward useswa noswa swapadding enableguidance": "Corral decides this by itself",
    (
        "device overridetensors overridenativecontext moecpu mmprojcpu visionmaxres genlimit gendefaultsoverwrite "
        r"draftgpu\w+ (no)?pipelineparallel usemtp"
    ): "Corral has no such setting",
}


@lru_cache(maxsize=1024)
def why_unused(key: str) -> str | None:
    return next(
        (reason for keys, reason in _REASONS.items() if re.fullmatch(keys.replace(" ", "|"), key)), None
    )
