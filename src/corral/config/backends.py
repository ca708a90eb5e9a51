"""What the `backend` setting may name."""

import re
from collections.abc import Iterable
from pathlib import PurePath

LLAMA_CPP, TRANSFORMERS = "llama-cpp", "transformers"
CONFIG = "config.json"
"""The file that stands for a transformers checkpoint."""
SAFETENSORS = "safetensors"
"""In place of a quant, it asks for a checkpoint as it is."""
TOKEN_VARIABLE = "LOCALAI_GRPC_AUTH_TOKEN"
"""Each call to an external backend carries its value."""

# LocalAI's names. Its old programs for one family of models each go by whichever can load the files.
_NAMES = {
    LLAMA_CPP: r".*llama[-.]?cpp.*|(go-)?llama(-stable|-ggml)?",
    TRANSFORMERS: r"(sentence)?transformers|huggingface(-embeddings)?|autogptq",
    None: r"falcon(-ggml)?|gpt4all(-llama|-mpt|-j)?|bert-embeddings|dolly|gpt2|gptj|gptneox|mamba|mpt|replit"
    r"|rerankers|rwkv|starcoder",
}


def is_built_in(backend: str) -> bool:
    return any(re.fullmatch(names, backend.strip(), re.IGNORECASE) for names in _NAMES.values())


def demanded(backend: str) -> str | None:
    """The one of our two that the name insists on."""
    matching = (own for own, names in _NAMES.items() if re.fullmatch(names, backend.strip(), re.IGNORECASE))
    return next(matching, None)


def of_file(path: PurePath) -> str:
    return TRANSFORMERS if path.name == CONFIG else LLAMA_CPP


def declared(declarations: Iterable[str]) -> dict[str, str]:
    """Each external backend's address or program, by its name. One text may hold several, with commas."""
    targets = {}
    for text in (one.strip() for several in declarations for one in several.split(",")):
        name, _, target = text.partition(":")
        if text and not (name and target):
            raise ValueError(f"{text!r} is not name:host:port or name:executable")
        targets[name] = target
    return {name: target for name, target in targets.items() if name}


def is_address(target: str) -> bool:
    return bool(re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", target))


def how_to_declare(name: str) -> str:
    return f"Use {LLAMA_CPP} or {TRANSFORMERS}, or start Corral with --external-grpc-backends {name:.80}:EXECUTABLE"
