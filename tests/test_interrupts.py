"""Ctrl-C at awkward moments, and standard streams that are closed."""

import os
import signal
import subprocess
import sys

import pytest

# Each runs before the command, and sends the process a Ctrl-C at some point of it.
WHILE_IMPORTING = """
class Interrupt:
    def find_spec(self, name, *_):
        if name == "typer":
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupt())
"""
WHILE_COMPILING = """
from mpkspec.emit import nvrtc
def compile_for_minutes(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(300)
nvrtc._compile = compile_for_minutes
"""


@pytest.mark.parametrize("moment", [WHILE_IMPORTING, WHILE_COMPILING], ids=["start", "compile"])
def test_ctrl_c_ends_a_command_at_once_and_quietly(tiny_spec, tmp_path, moment):
    code = f"import runpy, signal, sys, threading, time\n{moment}\n"
    code += "runpy.run_module('mpkspec', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, "emit", tiny_spec, "--kind=decode", "-o", tmp_path / "out"],
        env=os.environ | {"MPKSPEC_CACHE": str(tmp_path / "kernels")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert (done.returncode, done.stderr.strip()) == (130, "")
    assert not list(tmp_path.glob("out/*.cu*"))


def test_a_refusal_does_not_wait_for_the_kernels_that_had_begun_to_compile(tiny_spec, tmp_path):
    code = """
import runpy, time
from mpkspec.device import open as opening
from mpkspec.device.cuda import support
from mpkspec.emit import nvrtc
from tests.fake_card import FakeCard, uncompiled
opening.Device, support.compile_cubin = FakeCard, uncompiled
nvrtc.compile_cubin = lambda *_: time.sleep(300)
runpy.run_module("mpkspec", run_name="__main__")
"""
    flags = "--device=cuda", "--prompt=a", "--weights", tmp_path / "nothing"
    command = sys.executable, "-c", code, "run", tiny_spec, *flags
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "nothing" in done.stderr


@pytest.mark.parametrize("closed", ["stdin", "stdout"])
def test_the_viewer_without_a_standard_stream(cli, monkeypatch, tiny_spec, closed):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr(sys, closed, None)
    for command in (("view", "--demo"), ("run", tiny_spec, "--view")):
        status, _, errors = cli(*command)
        assert status == 2 and "needs a terminal" in errors
