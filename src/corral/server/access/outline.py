"""Measures JSON as it arrives. Parsing it takes the server's one thread, and up to 60 times its size in memory."""

from itertools import accumulate

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class JsonScanner:
    """However the text is cut into chunks, the measures are the same."""

    def __init__(self) -> None:
        self.nesting = 0
        self.values = 1
        """An empty array or object counts as two."""
        self._depth = 0
        self._in_string = self._escaping = self._is_wide = False

    def add(self, chunk: bytes) -> None:
        # In UTF-16, which Python's parser takes too, a byte may only look like a quotation mark.
        self._is_wide = self._is_wide or b"\0" in chunk
        structure = chunk if self._is_wide else self._outside_strings(chunk)
        self.values += sum(map(structure.count, (b",", b"[", b"{")))
        steps = memoryview(structure.translate(_STEPS, _NOT_BRACKETS)).cast("b")
        depths = list(accumulate(steps, initial=self._depth))
        self._depth, self.nesting = depths[-1], max(self.nesting, max(depths))

    def _outside_strings(self, chunk: bytes) -> bytes:
        if self._escaping or b"\\" in chunk:
            chunk = (b"\\" * self._escaping + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escaping = chunk.endswith(b"\\")
        pieces = chunk.split(b'"')
        outside = pieces[self._in_string :: 2]
        self._in_string ^= len(pieces) % 2 == 0
        return b"".join(outside)
