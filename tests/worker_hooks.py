"""Holds back the workers of another process, so that a test need not be quicker than they are."""

import os
import textwrap
from contextlib import contextmanager

_WAIT_TO_START = """
while os.path.exists({flag!r}):
    time.sleep(0.02)
"""
_STEP_SLOWLY = """
from corral.engine.core import EngineCore

def slow_step(self, step=EngineCore.step):
    if os.path.exists({flag!r}):
        time.sleep(0.05)
    return step(self)

EngineCore.step = slow_step
"""


def hooked_env(folder, code):
    """Return an environment in which each worker runs `code` as it starts. `os` and `time` are imported."""
    guard = "import os, sys, time\nif 'corral.runtime.worker' in sys.orig_argv:\n"
    (folder / "sitecustomize.py").write_text(guard + textwrap.indent(code, "    "))
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


class Brake:
    """Acts on the workers that run in its `env`, for as long as it is `applied`."""

    def __init__(self, folder, code):
        self._flag = folder / "applied"
        self.env = hooked_env(folder, code.format(flag=str(self._flag)))

    @classmethod
    def on_loads(cls, folder):
        """Make a brake under which a new worker does not begin its load."""
        return cls(folder, _WAIT_TO_START)

    @classmethod
    def on_steps(cls, folder):
        """Make a brake under which a thousand steps take most of a minute, on any machine."""
        return cls(folder, _STEP_SLOWLY)

    @contextmanager
    def applied(self):
        self._flag.touch()
        try:
            yield
        finally:
            self._flag.unlink()
