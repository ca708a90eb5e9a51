"""Users' regular expressions. RE2 never backtracks, so each search takes time linear in the text."""

import re
from typing import cast


def compile_regex(pattern: str) -> re.Pattern[str]:
    """Raises `ValueError` for a bad one. RE2's patterns have the methods of the standard library's."""
    import re2  # type: ignore[import-untyped]

    quiet = re2.Options()
    quiet.log_errors = False
    try:
        return cast(re.Pattern[str], re2.compile(pattern, quiet))
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").partition(":")[0]
        raise ValueError(f"{pattern[:200]!r} is not an RE2 pattern: {reason}") from None
