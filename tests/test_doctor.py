"""`mpkspec doctor`, on machines that lack things or have them broken."""

import json
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from mpkspec.device.cuda.driver import NoGpuError
from mpkspec.errors import RunError
from mpkspec.tools.doctor import extras, kernels, run
from mpkspec.tools.doctor.run import run_apart, run_here
from tests.fake_card import FakeCard


def only(findings):
    (finding,) = findings
    assert (finding.status == "ok") == (finding.help is None)
    return finding


def raising(error):
    def call(*_, **__):
        raise error

    return call


@pytest.mark.parametrize(
    ("version", "status", "words"),
    [(13_010, "ok", "CUDA 13.1"), (12_080, "missing", "CUDA 12.8"), (0, "missing", "no NVIDIA")],
)
def test_the_driver(monkeypatch, version, status, words):
    monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, version))
    finding = only(run_here("driver"))
    assert finding.status == status and words in finding.found


def test_cards_are_listed_with_what_each_can_do_with_the_others(monkeypatch):
    def card(ordinal=0):
        facts = {"name": "a card", "capability": (7, 5) if ordinal == 2 else (9, 0), "sms": 8}
        peers = {
            "has_access_to": lambda other: (ordinal, other.ordinal) != (2, 1),
            "has_atomics_on": lambda _: ordinal != 2,
        }
        return SimpleNamespace(ordinal=ordinal, gpu_count=lambda: 3, **facts, **peers)

    monkeypatch.setattr("mpkspec.device.cuda.driver.Card", card)
    monkeypatch.setattr("mpkspec.device.cuda.driver.Device", lambda ordinal: FakeCard())
    first, _, old, *pairs = run_here("gpu")
    assert first.found == (
        "0: a card, compute capability 9.0, 8 SMs, 17.18 GB free; "
        "kernels are built for it as sm_90a"
    )
    assert old.found == "2: a card, compute capability 7.5, 8 SMs; no kernel is built for it"
    assert (first.status, old.status) == ("ok", "missing")
    assert [(pair.status, pair.found) for pair in pairs] == [
        ("ok", "0 and 1: peer access, native peer atomics"),
        ("missing", "0 and 2: peer access, no native peer atomics"),
        ("missing", "1 and 2: no peer access, no native peer atomics"),
    ]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (NoGpuError("no NVIDIA driver was found"), "missing"),
        (RunError("cuDevicePrimaryCtxRetain failed with CUDA_ERROR_OUT_OF_MEMORY"), "broken"),
        (AttributeError("no such symbol"), "broken"),
    ],
)
def test_a_card_that_cannot_be_used(monkeypatch, error, status):
    monkeypatch.setattr("mpkspec.device.cuda.driver.Card", raising(error))
    finding = only(run_here("gpu"))
    assert finding.status == status and str(error) in finding.found


def test_a_missing_package_is_not_blamed_on_the_card(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpkspec.device.cuda.driver", None)
    finding = only(run_here("gpu"))
    assert finding.status == "broken" and "pip check" in finding.help


def test_nvrtc_compiles_and_leaves_the_cache_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("MPKSPEC_CACHE", str(tmp_path))
    assert only(run_apart("nvrtc")).details == {"version": "13.0"}
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(kernels, "_TINY_KERNEL", "not CUDA")
    finding = only(run_here("nvrtc"))
    assert finding.status == "broken" and "could not compile" in finding.found


def test_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert only(run_here("graphviz")).status == "missing"
    (tmp_path / "dot").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "dot").chmod(0o755)
    assert only(run_here("graphviz")).status == "broken"


def test_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MPKSPEC_CACHE", str(folder := tmp_path / "new" / "kernels"))
    assert only(run_here("cache")).status == "ok" and not list(tmp_path.iterdir())
    folder.mkdir(parents=True)
    (entry := folder / "a.kernel").write_bytes(bytes(1500))
    assert only(run_here("cache")).found == f"{folder}, with 1 kernel in 1.50 kB; writable"
    monkeypatch.setenv("MPKSPEC_CACHE", str(entry / "below"))
    finding = only(run_here("cache"))
    assert (finding.status, finding.details["writable"]) == ("broken", False)


@pytest.mark.parametrize(("version", "status"), [("5.23.0.dev0", "ok"), ("5.9.1", "missing")])
def test_the_version_of_transformers(monkeypatch, version, status):
    monkeypatch.setattr(extras, "import_module", lambda _: SimpleNamespace(__version__=version))
    assert only(run_here("verify")).status == status


def test_without_torch_the_advice_is_the_verify_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    finding = only(run_here("verify"))
    assert finding.status == "missing" and finding.found.startswith("no torch,")
    assert finding.help.replace("'", "").split()[2:] == project["optional-dependencies"]["verify"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('noise', end=''); raise OSError('no libtorch')", "OSError: no libtorch"),
        ("import os; os.kill(os.getpid(), 9)", "signal 9"),
        ("raise SystemExit('goodbye')", "status 1: goodbye"),
        ("import time; time.sleep(60)", "did not end"),
    ],
)
def test_a_library_that_fails_as_it_loads(monkeypatch, tmp_path, code, words):
    (tmp_path / "torch.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    if "sleep" in code:
        monkeypatch.setattr(run, "_DEADLINE_S", 0.5)
    finding = only(run_apart("verify"))
    assert finding.status == "broken" and words in finding.found


def test_only_what_is_broken_fails_the_command(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(run, "CHECKS", {n: run.CHECKS[n] for n in ("graphviz", "cache")})
    monkeypatch.setenv("PATH", str(tmp_path))
    status, output, _ = cli("doctor")
    assert status == 0 and "graphviz  missing" in output and "help: `apt install" in output
    (tmp_path / "file").touch()
    monkeypatch.setenv("MPKSPEC_CACHE", str(tmp_path / "file"))
    status, output, _ = cli("doctor", "--json")
    told = json.loads(output)
    assert (status, told["ok"]) == (1, False)
    assert [finding["status"] for finding in told["findings"]] == ["missing", "broken"]
