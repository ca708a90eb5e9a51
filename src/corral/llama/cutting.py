"""Cuts a long text where that cannot change its tokens: just before a special token's name.

llama.cpp's `tokenizer_st_partition` walks a list from its start for each such name, so its time is quadratic in them.
"""

from collections.abc import Collection, Iterator

from corral.core.vocab import one_of

_PIECE_CHARACTERS = 4096


class TextSplitter:
    def __init__(self, names: Collection[str], unsafe: Collection[str]) -> None:
        """`names` are all that llama.cpp will look for, and no cut goes before one of `unsafe`."""
        self._any_name, self._unsafe = one_of(filter(None, names)), unsafe
        self._longest = max(map(len, names), default=0)

    def pieces(self, text: str) -> Iterator[str]:
        start, at = 0, _PIECE_CHARACTERS
        while name := self._any_name.search(text, at):
            at = name.end()
            if name[0] not in self._unsafe and not any(self._is_spanned(text, edge) for edge in name.span()):
                yield text[start : name.start()]
                start, at = name.start(), name.start() + _PIECE_CHARACTERS
        yield text[start:]

    def _is_spanned(self, text: str, edge: int) -> bool:
        """Where names overlap, which one wins depends on the text around them."""
        names = (self._any_name.match(text, start) for start in range(max(edge - self._longest, 0), edge))
        return any(name and name.end() > edge for name in names)
