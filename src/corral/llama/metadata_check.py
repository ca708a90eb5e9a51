"""Tries changed metadata in a process of its own, since libllama aborts on many values instead of failing."""

import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from corral.config.model import Settings
from corral.core.errors import CorralError, ModelError
from corral.llama.model import UnallocatedModel
from corral.llama.params import ContextSize


def check(path: Path, settings: Settings) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    given = settings.model_dump_json(include={"overrides", "ngqa", "rms_norm_eps"})
    ended = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace")
    if ended.returncode < 0:
        assertion = re.search(r"GGML_ASSERT.*", ended.stderr)
        reason = assertion[0] if assertion else signal.strsignal(-ended.returncode)
        raise ModelError(
            f"llama.cpp cannot run {path} with these settings ({reason}). "
            "Check that overrides, ngqa and rms_norm_eps suit this file."
        )


if __name__ == "__main__":
    with suppress(CorralError):  # The caller will meet the same error.
        UnallocatedModel(Path(sys.argv[1]), Settings.model_validate_json(sys.stdin.read())).footprint(
            ContextSize(16, 1, 16, 16, 1)
        )
