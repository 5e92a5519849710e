"""Starts the command line, and ends its process promptly, even while a kernel compiles."""

import os
import signal
import sys
import threading
from contextlib import suppress

_INTERRUPTED = 128 + signal.SIGINT


def _exit_now(status: int) -> None:
    """Without waiting for other threads, since a compile in one of them cannot be stopped."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def main() -> None:
    interrupted = False

    def on_ctrl_c(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        from mpkspec.cli import app  # most of the start-up time

        app.main()
    except BaseException as error:
        is_compiling = any(thread.name.startswith("compile") for thread in threading.enumerate())
        if not interrupted and not (is_compiling and isinstance(error, SystemExit)):
            raise
        # An import that is interrupted may raise another error in place of KeyboardInterrupt.
        status = int(error.code or 0) if isinstance(error, SystemExit) else _INTERRUPTED
        if threading.active_count() > 1:
            _exit_now(status)
        sys.exit(status)
