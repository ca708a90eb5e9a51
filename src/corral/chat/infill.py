"""The prompt that asks a code model for the text between a prefix and a suffix, laid out as llama-server does."""

from corral.core.errors import InvalidRequestError
from corral.core.requests import Infill
from corral.core.vocab import Vocab


def infill_tokens(infill: Infill, vocab: Vocab) -> list[int]:
    marks, plain = vocab.infill, vocab.encode
    if marks.pre is None or marks.suf is None or marks.mid is None:
        raise InvalidRequestError(
            "This model has no tokens for filling in the middle. Leave out the suffix, or choose a code model."
        )
    tokens = [] if marks.rep is None else [marks.rep, *plain("myproject\n")]
    for name, text in infill.files:
        tokens += plain("\n\n--- snippet ---\n\n") if marks.sep is None else [marks.sep, *plain(f"{name}\n")]
        tokens += plain(text)
    tokens += [] if marks.sep is None else [marks.sep, *plain("filename\n")]
    return [*tokens, marks.pre, *plain(infill.prefix), marks.suf, *plain(infill.suffix), marks.mid]
