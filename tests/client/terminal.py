"""Runs the command on a pseudo-terminal, where it draws live text and progress bars."""

import os
import pty
import subprocess
import sys
from contextlib import suppress


def on_terminal(*arguments):
    """Everything that was written to the screen, escape sequences included."""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "sagestream", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment |= {"TERM": "xterm", "COLUMNS": "100", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal, env=environment) as run:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux's way to say that the other side has closed
            while data := os.read(screen, 65_536):
                shown += data
    os.close(screen)
    assert run.returncode == 0, shown
    return shown.decode()
