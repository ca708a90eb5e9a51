"""Reads tokenizer.json, and the files beside it that name special tokens."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from gguf import TokenType

from corral.catalog.convert.checkpoint import Checkpoint, Metadata, UnconvertibleError

TokenId = Annotated[int, msgspec.Meta(ge=0)]
Stage = dict[str, Any]


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class TokenizerModel(msgspec.Struct):
    vocab: dict[str, TokenId]
    merges: list[str | tuple[str, str]] | None = None
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _File(msgspec.Struct):
    model: Stage
    added_tokens: list[AddedToken] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None


@dataclass(frozen=True)
class Tokenizer:
    model: TokenizerModel
    added: dict[int, AddedToken]
    normalizers: list[Stage]
    pre_tokenizers: list[Stage]
    post_processors: list[Stage]
    settings: dict[str, Any]
    """tokenizer_config.json, over special_tokens_map.json."""

    def merges(self) -> list[tuple[str, str]]:
        return [m.partition(" ")[::2] if isinstance(m, str) else m for m in self.model.merges or []]

    def id_of(self, role: str) -> int | None:
        """The token that the settings name for a role such as "eos"."""
        named = self.settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        added = (id for id, token in self.added.items() if token.content == text)
        return next(added, self.model.vocab.get(text) if isinstance(text, str) else None)

    def frame(self) -> tuple[int | None, int | None]:
        """The tokens that are put before and after every text."""
        before: list[int] = []
        after: list[int] = []
        for stage in self.post_processors:
            match stage:
                case {"type": "ByteLevel"}:
                    pass
                case {"type": "BertProcessing", "cls": [_, int(cls)], "sep": [_, int(sep)]}:
                    before, after = [cls, *before], [*after, sep]
                case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
                    first, last = _template_frame(pieces, tokens)
                    before, after = first + before, after + last
                case _:
                    raise UnconvertibleError(f"llama.cpp has no post-processor {stage.get('type')}")
        if len(before) > 1 or len(after) > 1:
            raise UnconvertibleError("its tokenizer puts several tokens before or after each text")
        return next(iter(before), None), next(iter(after), None)


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    file = checkpoint.read("tokenizer.json", _File)
    # The oldest files do not name their model.
    if (kind := file.model.get("type")) not in ("BPE", "WordPiece", None):
        raise UnconvertibleError(f"its tokenizer is {kind}, not BPE or WordPiece")
    settings = checkpoint.settings("special_tokens_map.json") | checkpoint.settings("tokenizer_config.json")
    declared = checkpoint.parse(
        "tokenizer_config.json", settings.get("added_tokens_decoder", {}), dict[TokenId, AddedToken]
    )
    return Tokenizer(
        model=checkpoint.parse("tokenizer.json", file.model, TokenizerModel),
        added={token.id: token for token in file.added_tokens} | declared,
        normalizers=_stages(file.normalizer, "normalizers"),
        pre_tokenizers=_stages(file.pre_tokenizer, "pretokenizers"),
        post_processors=_stages(file.post_processor, "processors"),
        settings=settings,
    )


def _template_frame(pieces: list[Stage], tokens: dict[str, Stage]) -> tuple[list[int], list[int]]:
    def ids(side: list[Stage]) -> list[int]:
        return [int(id) for piece in side for id in tokens[piece["SpecialToken"]["id"]]["ids"]]

    try:
        text_at = ["Sequence" in piece for piece in pieces].index(True)
        return ids(pieces[:text_at]), ids(pieces[text_at + 1 :])
    except (LookupError, TypeError, ValueError) as error:
        raise UnconvertibleError("the TemplateProcessing stage in its tokenizer.json is damaged") from error


def _stages(stage: Stage | None, list_key: str) -> list[Stage]:
    if stage is None:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    return [inner for member in stage.get(list_key, []) for inner in _stages(member, list_key)]


# MERGED: Picks the tokenizer of llama.cpp that splits text as tokenizer.json does. There is no nearest match.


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


# MERGED: Builds the GGUF keys of a tokenizer: its tokens, their roles and the chat template.


# transformers' name for a role: GGUF's, with its spelling.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# GGUF has room for two more end tokens than `eos`. llama.cpp stops at these ones without being told.
_SPARE_END_ROLES = ("eot", "eom")
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "</s>")
# Some models leave their turn markers unflagged, and a user's text must not be able to forge those.
_MARKER = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+[|\N{FULLWIDTH VERTICAL LINE}]>")
_BYTE = re.compile("<0x[0-9A-F]{2}>")


class _Ids(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: list[TokenId] | TokenId | None = None

    def ends(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def vocabulary_metadata(checkpoint: Checkpoint, size: int) -> Metadata:
    """`size` is the number of rows in the model's embedding, which may be padded beyond its tokenizer."""
    tokenizer = read_tokenizer(checkpoint)
    splitting = splitting_metadata(tokenizer, size)
    lowercases = splitting.get("tokenizer.ggml.normalizer.lowercase")
    if checkpoint.settings("sentence_bert_config.json").get("do_lower_case") and not lowercases:
        raise UnconvertibleError("it lowercases text outside its tokenizer (sentence_bert_config.json)")

    first, last = tokenizer.frame()
    roles = _roles(checkpoint, tokenizer)
    tokens = _tokens(tokenizer)
    if (highest := max([*tokens, *roles.values()])) >= size:
        raise UnconvertibleError(f"its tokenizer has the id {highest}, but the model has {size} tokens")
    texts, types = zip(
        *(tokens.get(id, (f"[UNUSED_{id}]", TokenType.UNUSED)) for id in range(size)), strict=True
    )
    if len(set(texts)) < size:
        raise UnconvertibleError("two of its tokens have the same text")
    return {
        **splitting,
        "tokenizer.ggml.tokens": list(texts),
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.add_bos_token": first is not None,
        # WordPiece ends each text with the separator, which llama.cpp adds by itself.
        "tokenizer.ggml.add_eos_token": last is not None and not is_wordpiece(tokenizer),
        **{f"tokenizer.ggml.{_ROLES.get(role, role)}_token_id": id for role, id in roles.items()},
        **_chat_templates(checkpoint.chat_templates()),
    }


def _roles(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, int]:
    roles = {role: id for role in _ROLES if (id := tokenizer.id_of(role)) is not None}
    first, last = tokenizer.frame()
    if first is not None:
        roles["bos"] = first
    if is_wordpiece(tokenizer):
        unknown = tokenizer.model.vocab.get(tokenizer.model.unk_token or "")
        if unknown is None or last is None:
            raise UnconvertibleError("its WordPiece tokenizer has no unknown token or no separator")
        return {**roles, "unk": unknown, "sep": last}

    configs = [
        checkpoint.parse(name, checkpoint.settings(name), _Ids)
        for name in ("generation_config.json", "config.json")
    ]
    named_ends = [last, roles.get("eos"), *(id for config in configs for id in config.ends())]
    ends = [id for id in dict.fromkeys(named_ends) if id is not None]
    if not ends:
        raise UnconvertibleError("it names no eos_token")
    roles["eos"] = ends[0]
    # Left unset, llama.cpp would take an arbitrary ordinary token for the start of text.
    starts = (config.bos_token_id for config in configs)
    roles.setdefault("bos", next((id for id in starts if id is not None and id >= 0), ends[0]))

    known = {id for id, token in tokenizer.added.items() if token.content in _KNOWN_ENDS}
    spare = [id for id in ends[1:] if id not in known]
    if len(spare) > len(_SPARE_END_ROLES):
        raise UnconvertibleError(f"it has more end-of-generation tokens than GGUF can name ({ends})")
    return roles | dict(zip(_SPARE_END_ROLES, spare, strict=False))


def _tokens(tokenizer: Tokenizer) -> dict[int, tuple[str, TokenType]]:
    special = {tokenizer.id_of(role) for role in _ROLES} | set(tokenizer.frame())
    texts = {id: text for text, id in tokenizer.model.vocab.items()}
    texts |= {id: token.content for id, token in tokenizer.added.items()}

    def entry(id: int, text: str) -> tuple[str, TokenType]:
        added = tokenizer.added.get(id)
        if id in special or (added and (added.special or _MARKER.fullmatch(text))):
            return text, TokenType.CONTROL
        if added:
            return text, TokenType.USER_DEFINED
        if tokenizer.model.byte_fallback and _BYTE.fullmatch(text):
            return text, TokenType.BYTE
        if is_wordpiece(tokenizer):
            # llama.cpp marks the pieces that start a word, where WordPiece marks those that continue one.
            text = text[2:] if text.startswith("##") and text != "##" else SPACE + text
        return text, TokenType.NORMAL

    return {id: entry(id, text) for id, text in texts.items()}


def _chat_templates(templates: dict[str, str]) -> Metadata:
    key = "tokenizer.chat_template"
    return {key if name == "default" else f"{key}.{name}": text for name, text in templates.items() if text}
