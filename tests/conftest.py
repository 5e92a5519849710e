import functools
import gc
import os

import pytest

import mpkspec
import mpkspec.device.cuda.support  # sizes a buffer by CHUNK_ELEMENTS, before any test patches that
from mpkspec.cli.app import main
from tests import shapes
from tests.fake_card import FakeCard, uncompiled
from tests.families import DIVISIBLE, FAMILIES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shard(text):
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise ValueError(text)
    return number, count


def pytest_addoption(parser):
    """tests/gpu/conftest.py reads these, but pytest finds it too late for options."""
    group = parser.getgroup("GPU tests")
    group.addoption(
        "--shard", type=shard, default=(1, 1), metavar="I/N", help="part I of N, from 1"
    )
    group.addoption(
        "--extended", action="store_true", help="also the models that are usually left out"
    )
    group.addoption("--soak", action="store_true", help="also the server's five minutes of load")


def pytest_configure():
    """At Python's own threshold, a tenth of the tests' time goes on collecting garbage."""
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    os.environ.setdefault("MPKSPEC_CACHE", str(tmp_path_factory.mktemp("kernels")))


def download(name):
    """The folder of a real checkpoint."""
    import huggingface_hub

    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]
        )
    except Exception as error:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"cannot download {name}: {error}")


@pytest.fixture(scope="session")
def smollm2():
    return download(SMOLLM2)


@pytest.fixture(scope="session")
def family_checkpoint(tmp_path_factory):
    """Gives the checkpoint folder of an entry of FAMILIES or DIVISIBLE, for `mpkspec.load`."""
    from tests import reference

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        reference.initialise(*(FAMILIES | DIVISIBLE)[name]).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a folder with an awkward model's checkpoint, and its spec as model.yaml."""
    from tests import reference

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        family, params = shapes.AWKWARD[name]
        reference.initialise(family, params).save_pretrained(folder)
        shapes.write_spec(folder, family, params)
        return folder

    return save


@pytest.fixture
def tiny_spec(tmp_path):
    return shapes.write_spec(tmp_path, *shapes.AWKWARD["tiny"])


@pytest.fixture
def spec_file(tmp_path):
    def write(text, name="spec.yaml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def tiny(tiny_spec):
    with mpkspec.load(tiny_spec, device="cpu") as model:
        yield model


@pytest.fixture
def card(monkeypatch):
    """Models then load on a stand-in for a GPU, and nothing is compiled."""
    fake = FakeCard()
    monkeypatch.setattr("mpkspec.emit.nvrtc.compile_cubin", uncompiled)
    monkeypatch.setattr("mpkspec.device.cuda.support.compile_cubin", uncompiled)
    monkeypatch.setattr("mpkspec.device.open.Device", lambda: fake)
    return fake


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return (stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def last_token_wins(tmp_path):
    """A spec with 50,257 logits, all negative, of which the last is the largest."""
    import numpy as np
    from safetensors.numpy import save_file

    head = np.full((50257, 3), -2, np.float32)
    head[-1] = -1
    save_file(
        {"table.weight": np.ones_like(head), "head.weight": head}, tmp_path / "model.safetensors"
    )
    (tmp_path / "spec.yaml").write_text(
        "checkpoint: .\nmodel:\n"
        "  - x: {op: embed, in: tokens, weight: table, rows: 50257, size: 3}\n"
        "  - logits: {op: linear, in: x, weight: head, size: 50257}\n"
    )
    return tmp_path / "spec.yaml"
