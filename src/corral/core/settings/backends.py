"""What the `backend` setting may name."""

import re

# LocalAI's names for llama.cpp and its builds, and for the ggml programs whose models it has taken over.
_LLAMA_CPP = re.compile(
    r".*llama[-.]?cpp.*|(go-)?llama(-stable|-ggml)?|falcon(-ggml)?|gpt4all(-llama|-mpt)?"
    r"|bert-embeddings|dolly|gpt2|gptneox|mpt|replit|rwkv|starcoder",
    re.IGNORECASE,
)


def is_llama_cpp(backend: str) -> bool:
    return bool(_LLAMA_CPP.fullmatch(backend.strip()))
