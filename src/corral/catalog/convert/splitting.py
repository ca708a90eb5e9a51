"""Picks the tokenizer of llama.cpp that splits text as tokenizer.json does. There is no nearest match."""

import json

from corral.catalog.convert.checkpoint import Metadata, UnconvertibleError
from corral.catalog.convert.tokenizer import Stage, Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_GPT2_WORDS = "GPT-2 words"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# (the patterns that cut text into words, whether a word in the vocabulary skips the merges): llama.cpp's name
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2_WORDS,), False): "gpt-2",
    ((r"\p{N}", _GPT2_WORDS), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), False): "smaug-bpe",
}
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def is_wordpiece(tokenizer: Tokenizer) -> bool:
    return tokenizer.model.merges is None


def splitting_metadata(tokenizer: Tokenizer, size: int) -> Metadata:
    if is_wordpiece(tokenizer):
        return _wordpiece(tokenizer)
    if tokenizer.model.continuing_subword_prefix or tokenizer.model.end_of_word_suffix:
        raise UnconvertibleError("its BPE tokenizer marks the starts or ends of words")
    for token in tokenizer.added.values():
        if token.lstrip or token.rstrip or token.single_word:
            raise UnconvertibleError(f"its token {token.content!r} sets lstrip, rstrip or single_word")
    return _sentencepiece(tokenizer, size) if tokenizer.model.byte_fallback else _byte_level(tokenizer)


def _wordpiece(tokenizer: Tokenizer) -> Metadata:
    if tokenizer.pre_tokenizers != [{"type": "BertPreTokenizer"}]:
        raise _unknown("pre-tokenizer", tokenizer.pre_tokenizers)
    if tokenizer.model.continuing_subword_prefix != "##" or None in tokenizer.frame():
        raise UnconvertibleError("its WordPiece tokenizer does not use ##, [CLS] and [SEP] as BERT's does")
    match tokenizer.normalizers:
        case [{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} as normalizer]:
            # transformers lets tokenizer_config.json overrule the normalizer.
            lowercase = bool(tokenizer.settings.get("do_lower_case", normalizer.get("lowercase")))
            strip = tokenizer.settings.get("strip_accents", normalizer.get("strip_accents"))
        case _:
            raise _unknown("normalizer", tokenizer.normalizers)
    return {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.normalizer.lowercase": lowercase,
        "tokenizer.ggml.normalizer.strip_accents": lowercase if strip is None else bool(strip),
    }


def _byte_level(tokenizer: Tokenizer) -> Metadata:
    if tokenizer.normalizers not in ([], [{"type": "NFC"}]):
        raise _unknown("normalizer", tokenizer.normalizers)
    stages = tokenizer.pre_tokenizers
    patterns = tuple(pattern for stage in stages if (pattern := _pattern(stage)))
    name = _PRE_TOKENIZERS.get((patterns, tokenizer.model.ignore_merges))
    if name is None or stages[-1].get("type") != "ByteLevel":
        raise _unknown("pre-tokenizer", stages)
    return {**_merging(tokenizer, name), "tokenizer.ggml.normalizer.nfc": bool(tokenizer.normalizers)}


def _pattern(stage: Stage) -> str | None:
    """What a stage cuts text by; None if it does not cut."""
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _GPT2_WORDS if stage.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return r"\p{N}"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    raise _unknown("pre-tokenizer", [stage])


def _sentencepiece(tokenizer: Tokenizer, size: int) -> Metadata:
    vocabulary = tokenizer.model.vocab
    if any(f"<0x{byte:02X}>" not in vocabulary for byte in range(256)):
        raise UnconvertibleError("its tokenizer falls back to bytes, but lacks some of their tokens")
    scheme = _prepend_scheme(tokenizer)
    prefix: Metadata = {"tokenizer.ggml.add_space_prefix": scheme != "never"}
    if scheme == "first":
        # llama.cpp's SentencePiece puts a space after every special token. Only its BPE can leave that
        # out, and this pre-tokenizer is the one that does nothing but escape spaces and cut at newlines.
        if any("\n" in text and text.strip("\n") for text in vocabulary):
            raise UnconvertibleError("its tokenizer has tokens that join a newline to other text")
        return {
            **_merging(tokenizer, "sarvam-moe"),
            **prefix,
            "tokenizer.ggml.metaspace.prepend_scheme": scheme,
        }

    # SentencePiece makes the token with the best score first, so an earlier merge is a higher score.
    merges = tokenizer.merges()
    ranks = {vocabulary.get(left + right): rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(id, len(merges))) for id in range(size)]
    return {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores, **prefix}


def _prepend_scheme(tokenizer: Tokenizer) -> str:
    """Which stretches of text between special tokens get a leading space: always, first or never."""
    settings = tokenizer.settings
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        # For this class transformers goes by tokenizer_config.json, whatever tokenizer.json says.
        if not settings.get("add_prefix_space", True):
            return "never"
        return "always" if settings.get("legacy") else "first"
    stages = tokenizer.normalizers + tokenizer.pre_tokenizers
    if stages == [{"type": "Prepend", "prepend": SPACE}, _ESCAPE_SPACES]:
        return "always"
    if stages == [_ESCAPE_SPACES]:
        return "never"
    for scheme in ("always", "first", "never"):
        if stages == [{"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}]:
            return scheme
    raise _unknown("pre-tokenizer", stages)


def _merging(tokenizer: Tokenizer, pre_tokenizer: str) -> Metadata:
    if not tokenizer.model.merges:
        raise UnconvertibleError("its BPE tokenizer has no merges")
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer.merges()],
        # Left on, llama.cpp would drop spaces before punctuation when it turns tokens back into text.
        "tokenizer.ggml.clean_spaces": False,
    }


def _unknown(role: str, stages: list[Stage]) -> UnconvertibleError:
    return UnconvertibleError(f"Corral does not know the {role} in its tokenizer.json, {json.dumps(stages)}")
