"""Reads text as people's editors save it."""

import codecs
import re
from io import BufferedReader, TextIOWrapper

NOT_TEXT = re.compile("[\ud800-\udfff\0]")
"""What `lines_of` makes of a file in another encoding."""


def lines_of(file: BufferedReader) -> TextIOWrapper:
    """UTF-8 or marked UTF-16, with any line ends. A byte that is not UTF-8 becomes half a surrogate pair."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return TextIOWrapper(file, "utf-16", "replace")
    return TextIOWrapper(file, "utf-8-sig", "surrogateescape")
