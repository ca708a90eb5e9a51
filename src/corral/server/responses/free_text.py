"""A custom tool's input, taken piece by piece out of the JSON in which the model writes it."""

import json
import re

_OPENING = re.compile(r':\s*"')
# Stops before the closing quote, an unfinished escape, and the first half of a surrogate pair.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+')


class CustomToolInput:
    """Reads an object whose only value is a string."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False

    def feed(self, piece: str) -> str:
        self._held += piece
        if not self._inside:
            if not (opening := _OPENING.search(self._held)):
                return ""
            self._inside, self._held = True, self._held[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
