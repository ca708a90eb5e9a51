"""Builds the GGUF keys of a tokenizer: its tokens, their roles and the chat template."""

import re

import msgspec
from gguf import TokenType

from corral.catalog.convert.checkpoint import Checkpoint, Metadata, UnconvertibleError
from corral.catalog.convert.splitting import SPACE, is_wordpiece, splitting_metadata
from corral.catalog.convert.tokenizer import TokenId, Tokenizer, read_tokenizer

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
