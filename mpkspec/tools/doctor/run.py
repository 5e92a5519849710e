"""Runs each check in a process of its own.

A check imports what it needs only there: a damaged library may raise anything, kill its process
or hang, and the other checks must still be told.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from mpkspec.emit.nvrtc import compile_pool
from mpkspec.errors import RunError
from mpkspec.tools.doctor import extras, kernels
from mpkspec.tools.doctor.finding import Finding

_DEADLINE_S = 120

# Each check, and what to do if it fails outright.
CHECKS: dict[str, tuple[Callable[[], Iterator[Finding]], str]] = {
    "driver": (kernels.check_driver, kernels.MEND_DRIVER),
    "gpu": (
        kernels.check_gpus,
        "see what `nvidia-smi` says of the card and its processes",
    ),
    "nvrtc": (kernels.check_nvrtc, kernels.MEND_NVRTC),
    "graphviz": (extras.check_graphviz, f"install it again: {extras.MEND_GRAPHVIZ}"),
    "cache": (kernels.check_cache, kernels.MEND_CACHE),
    "verify": (
        extras.check_verify,
        f"{extras.MEND_VERIFY} --force-reinstall",
    ),
}


def _broken(name: str, why: str) -> list[Finding]:
    return [Finding(name, "broken", " ".join(why.split())[:400], CHECKS[name][1])]


def run_here(name: str) -> list[Finding]:
    try:
        return list(CHECKS[name][0]())
    except ModuleNotFoundError as error:
        return [Finding(name, "broken", str(error), "install what `pip check` says is lacking")]
    except RunError as error:
        return _broken(name, str(error))
    except Exception as error:
        return _broken(name, f"{type(error).__name__}: {error}")


def run_apart(name: str) -> list[Finding]:
    """The other process finds the modules that this one would, wherever it was started."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, map(Path, sys.path)))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_DEADLINE_S,
        )
    except subprocess.TimeoutExpired:
        return _broken(name, f"the check did not end in {_DEADLINE_S} s")
    except OSError as error:
        return _broken(name, f"the check could not start: {error}")
    try:
        return [Finding(**fields) for fields in json.loads(done.stdout.splitlines()[-1])]
    except (IndexError, TypeError, ValueError):
        how = f"signal {-done.returncode}" if done.returncode < 0 else f"status {done.returncode}"
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        return _broken(name, ": ".join([f"the check ended with {how}", *last_words]))


def examine() -> list[Finding]:
    with compile_pool(len(CHECKS)) as pool:
        return [finding for findings in pool.map(run_apart, CHECKS) for finding in findings]


if __name__ == "__main__":
    # On a line of its own, after whatever a library has printed.
    print("\n" + json.dumps([asdict(finding) for finding in run_here(sys.argv[1])]))
