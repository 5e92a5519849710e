"""How long a cold cache keeps a user waiting, on a stand-in for a GPU."""

import sys
import threading
from concurrent.futures import Future

from mpkspec.device import progress
from mpkspec.device.cuda.support import Support
from mpkspec.emit import nvrtc


def test_a_run_compiles_all_that_its_prompt_needs_while_the_weights_load(
    card, cli, tiny_spec, monkeypatch
):
    compile_cubin, load_weights = nvrtc.compile_cubin, Support.load_weights
    together = threading.Barrier(5, timeout=60)  # four buckets, and the weights

    def meeting(then):
        return lambda *arguments: (together.wait(), then(*arguments))[1]

    monkeypatch.setattr(nvrtc, "compile_cubin", meeting(compile_cubin))
    monkeypatch.setattr(Support, "load_weights", meeting(load_weights))
    flags = "--device", "cuda", "--max-context", 140, "--max-new-tokens", 2, "--prompt", "x" * 130
    assert cli("run", tiny_spec, *flags)[0] == 0
    assert len({source for _, source, _ in card.launches}) == 2


def test_a_terminal_shows_a_compile_that_is_not_cached(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    cached, cold = Future(), Future()
    cached.set_result(None)
    progress.await_compiles([cached])
    assert not capsys.readouterr().err

    as_completed = progress.as_completed
    monkeypatch.setattr(progress, "as_completed", lambda c: cold.set_result(0) or as_completed(c))
    progress.await_compiles([cached, cold])
    assert "compiling kernels" in capsys.readouterr().err
