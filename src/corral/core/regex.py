"""Compiles users' regular expressions with RE2, which never backtracks and so searches in linear time."""

import re
from typing import cast


def compile_regex(pattern: str) -> re.Pattern[str]:
    """Compile a pattern, or raise `ValueError`. The result has the methods of an `re.Pattern`."""
    import re2  # type: ignore[import-untyped]

    quiet = re2.Options()
    quiet.log_errors = False
    try:
        return cast(re.Pattern[str], re2.compile(pattern, quiet))
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").partition(":")[0]
        raise ValueError(f"{pattern[:200]!r} is not an RE2 pattern: {reason}") from None
