"""Applies LocalAI's text edits to a reply as it streams: `cutstrings`, `extract_regex`, `trimspace`, `trimsuffix`.

However the text is split into pieces, the same text comes out.
"""

import re
import time

from corral.config.options import Options
from corral.core import regex
from corral.core.errors import InvalidRequestError
from corral.engine.output.holdback import HoldbackMatcher

# The time limit of `cutstrings`. The search for each match may read to the text's end, while other requests wait.
_CUTSTRINGS_SECONDS = 1


class PostProcessor:
    """Passes one reply's text through the request's edits, in order."""

    def __init__(self, options: Options) -> None:
        self._steps: list[_Edit] = []
        if options.cutstrings or options.extract_regex:
            self._steps.append(_Patterns(options))
        for prefix in options.trimspace:
            self._steps += [_Prefix(prefix), _Strip()]
        for suffix in options.trimsuffix:
            self._steps += [_Suffix(suffix), _Strip()]

    def push(self, text: str, *, last: bool = False) -> str:
        """Add text, and return the edited text that can no longer change. With `last`, nothing is held back."""
        for step in self._steps:
            text, step.held = step.split(step.held + text, last)
        return text


class _Edit:
    """One edit, with the text that it holds back."""

    held = ""

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """Return the edited text that is final, and the rest, which must wait for more text."""
        raise NotImplementedError


class _Patterns(_Edit):
    """Applies `cutstrings` and `extract_regex`. A match may depend on later text, so the whole reply waits."""

    def __init__(self, options: Options) -> None:
        self._cuts: list[re.Pattern[str]] = [*map(regex.compile_regex, options.cutstrings)]
        self._extracts: list[re.Pattern[str]] = [*map(regex.compile_regex, options.extract_regex)]

    def split(self, text: str, last: bool) -> tuple[str, str]:
        if not last:
            return "", text
        deadline = time.thread_time() + _CUTSTRINGS_SECONDS

        def delete(_: re.Match[str]) -> str:
            if time.thread_time() > deadline:
                raise InvalidRequestError("cutstrings takes too long on this reply. Give simpler patterns.")
            return ""

        for pattern in self._cuts:
            text = pattern.sub(delete, text)
        return "".join(match[0] for pattern in self._extracts if (match := pattern.search(text))) or text, ""


class _Prefix(_Edit):
    """Removes a prefix from the reply's start."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def split(self, text: str, last: bool) -> tuple[str, str]:
        if not last and len(text) < len(self._prefix) and self._prefix.startswith(text):
            return "", text
        prefix, self._prefix = self._prefix, ""
        return text.removeprefix(prefix), ""


class _Suffix(_Edit):
    """Removes a suffix from the reply's end."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix
        self._holdback = HoldbackMatcher([suffix])

    def split(self, text: str, last: bool) -> tuple[str, str]:
        if last or not self._suffix:
            return text.removesuffix(self._suffix), ""
        if text.endswith(self._suffix):
            return text.removesuffix(self._suffix), self._suffix
        safe = self._holdback.partial_start(text)
        return text[:safe], text[safe:]


class _Strip(_Edit):
    """Strips white space from both ends of the reply."""

    _begun = False

    def split(self, text: str, last: bool) -> tuple[str, str]:
        text = text if self._begun else text.lstrip()
        self._begun |= bool(text)
        settled = text.rstrip()
        return settled, text[len(settled) :]
