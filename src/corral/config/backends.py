"""The names that the `backend` setting takes, and the notation that declares an external backend."""

import re
from collections.abc import Iterable
from pathlib import PurePath

LLAMA_CPP, TRANSFORMERS = "llama-cpp", "transformers"
CONFIG = "config.json"
"""The file whose path stands for a whole transformers checkpoint."""
SAFETENSORS = "safetensors"
"""The label that, in place of a quantization, asks for a checkpoint without converting it."""
TOKEN_VARIABLE = "LOCALAI_GRPC_AUTH_TOKEN"
"""The environment variable that holds the token which is sent with each call to an external backend."""

# LocalAI's names for each built-in backend. Those under None were its programs for one family of models each,
# and mean whichever backend can load the files.
_NAMES = {
    LLAMA_CPP: r".*llama[-.]?cpp.*|(go-)?llama(-stable|-ggml)?",
    TRANSFORMERS: r"(sentence)?transformers|huggingface(-embeddings)?|autogptq",
    None: r"falcon(-ggml)?|gpt4all(-llama|-mpt|-j)?|bert-embeddings|dolly|gpt2|gptj|gptneox|mamba|mpt|replit"
    r"|rerankers|rwkv|starcoder",
}


def is_built_in(backend: str) -> bool:
    """Tell whether the name is one of Corral's or LocalAI's for a backend that Corral has itself."""
    return any(re.fullmatch(names, backend.strip(), re.IGNORECASE) for names in _NAMES.values())


def builtin_for(backend: str) -> str | None:
    """Return `LLAMA_CPP` or `TRANSFORMERS` if the name stands for that backend, and otherwise None."""
    matching = (own for own, names in _NAMES.items() if re.fullmatch(names, backend.strip(), re.IGNORECASE))
    return next(matching, None)


def of_file(path: PurePath) -> str:
    """Return the built-in backend that runs this model file."""
    return TRANSFORMERS if path.name == CONFIG else LLAMA_CPP


def parse_external(declarations: Iterable[str]) -> dict[str, str]:
    """Parse declarations of external backends into each one's address or executable, by name.

    One string may hold several declarations, separated by commas.
    """
    targets = {}
    for text in (one.strip() for several in declarations for one in several.split(",")):
        name, _, target = text.partition(":")
        if text and not (name and target):
            raise ValueError(f"{text!r} is not name:host:port or name:executable")
        targets[name] = target
    return {name: target for name, target in targets.items() if name}


def is_address(target: str) -> bool:
    """Tell whether a declared target is `host:port`, and so not an executable."""
    return bool(re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", target))


def how_to_declare(name: str) -> str:
    """Return the advice that follows an error about an unknown backend."""
    return f"Use {LLAMA_CPP} or {TRANSFORMERS}, or start Corral with --external-grpc-backends {name:.80}:EXECUTABLE"
