"""Runs a command in a child process that Linux stops at a cap on memory and on CPU time."""

import io
import multiprocessing
import resource
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from mpkspec.cli.app import main

MOST_BYTES, MOST_CPU_S = 500_000_000, 10  # beyond what the imports take

_CHILDREN = multiprocessing.get_context("forkserver")  # whose children share one set of imports
_CHILDREN.set_forkserver_preload(
    [
        __name__,
        "mpkspec.api.model",
        "mpkspec.tools.check.facts",
        "mpkspec.tools.importing.run",
        "mpkspec.tools.report",
        "mpkspec.tools.subjects",
    ]
)


def _run(arguments, output):
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + MOST_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_S,) * 2)
    with output.open("w") as errors, redirect_stderr(errors), redirect_stdout(io.StringIO()):
        main(arguments)


def run_capped(folder, *arguments):
    """The exit status, which is 1 past the memory and negative past the time, and stderr."""
    output = folder / "stderr.txt"
    child = _CHILDREN.Process(target=_run, args=(list(map(str, arguments)), output))
    child.start()
    child.join()
    return child.exitcode, output.read_text()
