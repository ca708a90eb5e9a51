"""The keys of a `.kcpps` file that set nothing about a model here, and why."""

import re
from functools import lru_cache

_REASONS = {
    "port port_param host": "one server has many models, so give `corral serve` its --port and --host",
    "ssl multiuser ratelimit maxrequestsize quiet": "a model's file does not set up the server",
    "password": "a model's file cannot protect the server, so give `corral serve` an --api-key",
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
