"""Memory that runs out gives a clear error, and none leaks or is touched out of bounds."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

import mpkspec
from mpkspec import InputError
from tests.gpu.models import on

RUN = (sys.executable, "-m", "mpkspec", "run", "--weights=random", "--device=cuda")


@contextmanager
def all_memory_taken(device):
    taken, size_bytes = [], device.free_bytes()
    while size_bytes >= 1 << 20:
        try:
            taken.append(device.allocate(size_bytes))
        except mpkspec.RunError:
            size_bytes //= 2
    try:
        yield
    finally:
        for address in taken:
            device.free(address)


@pytest.mark.alone
@on("dense", quick=False)
def test_a_gpu_that_is_out_of_memory(loaded, device):
    with loaded.load_afresh(max_context=10**6) as model:
        expected = model.generate([1, 2], 9).token_ids
        model._engine.backend.prepare("long")
        with all_memory_taken(device):
            with pytest.raises(InputError, match="the model would take"):
                loaded.load_afresh()
            with pytest.raises(InputError, match="KV cache of 500,002 tokens"):
                model.generate([1, 2], 500_000)
            with pytest.raises(InputError, match="the logits would take"):
                model.logits([1] * 8000)
            command = [*RUN, loaded.spec, "--prompt-ids=1"]
            other = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert model.generate([1, 2], 9).token_ids == expected
    assert other.returncode == 1 and "out of memory" in other.stderr
    assert "Traceback" not in other.stderr


@on("qwen3-8b-4-layers")
def test_what_cannot_fit_is_refused(loaded):
    with pytest.raises(InputError, match="the model would take"):
        mpkspec.load("qwen3-8b", device="cuda", overrides={"intermediate_size": 10**6})
    with loaded.load_afresh(max_context=16 * 10**6) as model:
        with pytest.raises(InputError, match="KV cache of 15,000,001 tokens"):
            model.generate([1], 15_000_000)
        assert len(model.generate([1], 2).token_ids) == 2


@pytest.mark.alone
@on("dense", quick=False)
def test_requests_and_models_leak_no_memory(loaded, device):
    def use():
        with loaded.load_afresh() as model:
            for length in (5, 700, 90):
                model.generate(loaded.tokens(59), length)
        return device.free_bytes()

    assert use() == use()


@pytest.mark.alone
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@on("llama", "unusual", "qwen3_moe", quick=False)
def test_memcheck_is_clean(loaded, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(f"{loaded.tokens(61)}\n[5, 6]\n")
    run = [*RUN, loaded.spec, "--prompts", prompts, "--max-new-tokens=6", "--trace", tmp_path / "t"]
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=9", *run]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    is_clean = done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout
    assert is_clean, done.stdout + done.stderr
