"""Runs the `corral` command in this process, or in a terminal of its own."""

import os
import pty
import re
import select
import sys
from contextlib import contextmanager

from typer.testing import CliRunner

from corral.cli import app
from tests.serving import CORRAL

_PASTE_MODE_ON = "\x1b[?2004h"


def invoke(*arguments, stdin=""):
    """Return a command's standard output and standard error. It raises the command's errors."""
    result = CliRunner().invoke(app, [*map(str, arguments)], input=stdin, catch_exceptions=False)
    return result.stdout, result.stderr


class Terminal:
    def __init__(self, *arguments):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            variables = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
            os.execve(sys.executable, [*CORRAL, *map(str, arguments)], os.environ | variables)

    def ask(self, keys, until=_PASTE_MODE_ON):
        """Type, and return what is printed up to a text, by default the next prompt. Only styles are kept."""
        os.write(self.fd, keys.encode())
        screen = b""
        while until.encode() not in screen:
            assert select.select([self.fd], [], [], 60)[0], screen
            screen += os.read(self.fd, 4096)
        return re.sub(r"\x1b\[[\d;?]*[A-Za-ln-z]", "", screen.decode(errors="replace"))


@contextmanager
def chatting(*arguments):
    """Yield a terminal in which `corral run` was started. It must leave with status 0 at Ctrl-D."""
    terminal = Terminal("run", *arguments)
    with os.fdopen(terminal.fd, "rb"):
        yield terminal
        os.write(terminal.fd, b"\x04")
        assert os.waitpid(terminal.pid, 0)[1] == 0
