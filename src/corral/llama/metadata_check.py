"""Checks in a child process that libllama survives a model's metadata overrides.

On many wrong values libllama aborts instead of returning an error. This module is both the caller and the child.
"""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from corral.config.model import Settings
from corral.core.errors import CorralError, ModelError
from corral.llama.model import CHECK_OVERRIDES_ADVICE, UnallocatedModel
from corral.llama.params import ContextSize


def check(path: Path, settings: Settings) -> None:
    """Raise `ModelError` if the settings' metadata overrides make libllama abort."""
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    overrides_json = settings.model_dump_json(include={"overrides", "ngqa", "rms_norm_eps"})
    result = subprocess.run(command, input=overrides_json, capture_output=True, text=True, errors="replace")
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or "it crashed"
        raise ModelError(
            f"llama.cpp cannot run {path} with these settings ({reason}). {CHECK_OVERRIDES_ADVICE}"
        )


def _main() -> None:
    """Open the model named on the command line, with the settings on stdin, and lay out a tiny context."""
    with suppress(CorralError):  # The caller will meet the same error when it loads the model.
        model = UnallocatedModel([Path(sys.argv[1])], Settings.model_validate_json(sys.stdin.read()))
        model.memory_use(ContextSize(cells=16, sequences=1, batch_tokens=16, outputs=16, threads=1))


if __name__ == "__main__":
    _main()
