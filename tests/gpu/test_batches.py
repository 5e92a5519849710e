"""Batches and wide steps on a GPU."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from mpkspec.runtime.gpu_batch import GpuBatch

import mpkspec
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.engine.request import Request
from mpkspec.engine.scheduler import run_batch
from mpkspec.ir.records import CLAIMS_ATTENTION, CLAIMS_EXPERTS
from mpkspec.ir.sampling import Sampling
from mpkspec.trace.file import load_trace
from tests import plain, reference
from tests.families import FAMILIES, TOKENS
from tests.gpu import gate
from tests.shapes import REAL, some_tokens, write_spec


@pytest.mark.parametrize(
    ("name", "step", "sms"),
    [
        ("gemma2", "batch32", None),
        ("gpt2", "batch8", None),
        ("gpt_neox", "batch32", 7),
        ("gpt_oss", "batch32", None),
        ("qwen3_moe", "batch8", 1),
    ],
)
def test_batches_of_awkward_shapes(family_checkpoint, name, step, sms):
    folder, tokens = family_checkpoint(name), some_tokens(TOKENS, 331)
    assert max(gate.ratios_from_files(folder, folder, tokens, [step], sms=sms)) <= gate.GATE


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b"])
def test_four_layers_at_full_width(tmp_path, name):
    spec = tmp_path / "spec.yaml"
    spec.write_text(f"extends: {name}\nparams: {{num_hidden_layers: 4}}\n")
    ratios = gate.ratios_in_memory(spec, some_tokens(150, 49152), steps=["batch8", "batch32"])
    assert max(ratios) <= gate.GATE


def test_wide_steps_over_a_long_prompt(tmp_path):
    """Two steps, of which the second has a history, and rows that fill no block."""
    family, params = REAL["Qwen3-4B"]
    spec = write_spec(tmp_path, family, params | {"num_hidden_layers": 3, "vocab_size": 4099})
    assert max(gate.ratios_in_memory(spec, some_tokens(2400, 4099), steps=["wide"])) <= gate.GATE


def test_wide_steps_with_sinks_and_a_window(tmp_path, spec_file):
    """No dense family has sinks, so a plain evaluation in bfloat16 sets the bound."""
    write_spec(tmp_path, *FAMILIES["mistral"])
    attend = "{op: attention, q: q, k: k, v: v, head_dim: head_dim, window: 70, sinks: sinks}"
    spec = spec_file(f"extends: model.yaml\nblocks: {{attend: [a: {attend}]}}\n")
    tokens = some_tokens(300, 331)
    with mpkspec.load(spec, device="cuda", max_context=400) as model:
        logits, _ = gate.run_steps(model._executor, tokens, ["wide"])["wide"]
    rounded, exact = (
        plain.Evaluation(model._lowered.used, RandomWeights(0), tokens, bf16=bf16).logits
        for bf16 in (True, False)
    )
    assert gate.ratio(logits, rounded, exact) <= gate.GATE


@pytest.fixture(scope="module")
def model(saved):
    folder = saved("head-128")
    with mpkspec.load(folder / "model.yaml", folder, "cuda", deadline_s=5) as loaded:
        yield loaded


def run(model, requests, rows, byte=0):
    """Over memory that is full of `byte`."""
    batch, found = model._executor.open_batch(requests, rows, None), [[] for _ in requests]
    executor = model._executor
    executor.cuda.fill(
        executor.pages.address, executor.pages.count * executor.pages.page_bytes, byte
    )
    executor.cuda.fill(executor.launcher.arguments["activations"], executor.activation_bytes, byte)
    for number, token in run_batch(batch, requests):
        found[number] += [] if token is None else [token]
    assert sorted(batch.free_pages) == list(range(batch.pages))
    return found


def mixed_requests(count, **more):
    random = np.random.default_rng(0)
    sizes = zip(random.integers(1, 150, count), random.integers(1, 40, count), strict=True)
    return [Request(random.integers(2049, size=length), int(new), **more) for length, new in sizes]


def test_a_thousand_mixed_requests(model, saved):
    stop_tokens = frozenset(range(0, 2049, 50))
    requests = mixed_requests(1000, stop_tokens=stop_tokens)
    first = run(model, requests, 32)
    owned = len(model._executor.cuda.first._owned)
    assert (
        run(model, requests, 32, 0xFF) == first and len(model._executor.cuda.first._owned) == owned
    )
    folder = saved("head-128")
    references = [reference.load(folder, kind, "cuda") for kind in (torch.bfloat16, torch.float32)]
    for request, new in zip(requests, first, strict=True):
        assert stop_tokens.isdisjoint(new[:-1])
        assert len(new) == request.new_tokens or new[-1] in stop_tokens
        tokens, start = [*request.prompt, *new], len(request.prompt) - 1
        tokens += [0] * (200 - len(tokens))  # torch plans attention anew for each length
        rounded, exact = (reference.logits(r, tokens)[start : start + len(new)] for r in references)
        gate.assert_near_the_top(np.array(new)[:, None], rounded, exact)


def test_claimed_jobs_give_the_same_tokens_as_dealt_ones(model, monkeypatch):
    requests, found = mixed_requests(50), []
    requests[::7] = [Request(np.array(some_tokens(900, 2049)), 20)] * 8
    for claims in (0, CLAIMS_ATTENTION):
        monkeypatch.setattr(GpuBatch, "claims_jobs", lambda *_, claims=claims: claims)
        found.append(run(model, requests, 32))
    assert found[0] == found[1]


def test_experts_claimed_and_dealt(family_checkpoint, monkeypatch):
    requests, found = [replace(r, prompt=r.prompt[:60] % 331) for r in mixed_requests(50)], []
    with mpkspec.load(family_checkpoint("gpt_oss"), device="cuda", deadline_s=5) as model:
        for claims in (0, CLAIMS_EXPERTS):
            monkeypatch.setattr(GpuBatch, "claims_jobs", lambda *_, claims=claims: claims)
            found.append(run(model, requests, 32))
    assert found[0] == found[1] and len(set(map(tuple, found[0]))) > 40


def test_a_sampled_batch_draws_as_a_sequence_alone_does(model):
    """With a flat distribution the noise decides, and rounding does not."""
    seeds = (Sampling(1e6, seed=(1 << 63) + i) for i in range(40))
    requests = [replace(request, sampling=next(seeds)) for request in mixed_requests(40)]
    alone = [list(model._executor.generate(request, None)) for request in requests]
    assert run(model, requests, 20) == alone


def test_a_request_that_cannot_fit_leaves_the_others_to_finish(model, monkeypatch):
    executor, requests = model._executor, mixed_requests(9)
    expected = run(model, requests, 32)
    requests.insert(3, Request(np.array([1]), 16_000_000))
    monkeypatch.setattr(executor.cuda, "free_bytes", lambda: 10**9)
    found = run(model, requests, 32)
    (error,) = found.pop(3)
    assert "would take 32.77 GB, but" in str(error) and found == expected


def test_a_list_of_prompts_is_traced(model, cli, tmp_path):
    prompts = [request.prompt.tolist() for request in mixed_requests(12)]
    results = model.generate(prompts, 9, trace=tmp_path / "t")
    assert [r.token_ids for r in model.generate(prompts, 9)] == [r.token_ids for r in results]
    steps = {t.kind.name: t.steps for t in load_trace(tmp_path / "t").timelines}
    assert steps["batch32"].rows.tolist() == [12] * 8
    for kind in ("batch32", "wide"):
        assert f"{kind} steps" in cli("report", tmp_path / "t", "--kind", kind)[1]


def test_a_batch_repeats_while_another_process_shares_the_gpu(spec_file):
    """Each switch delays loads from global memory, and the reads of tiles behind them."""
    spec = spec_file("extends: qwen3-8b\nparams: {num_hidden_layers: 4, vocab_size: 2048}")
    request = Request(np.zeros(0, np.int64), 64)
    other = [sys.executable, "-m", "mpkspec", "run", spec, "--weights=random", "--device=cuda"]
    other += ["--prompt-ids=1", "--max-new-tokens=40000"]
    with mpkspec.load(spec, "random", "cuda") as model:
        executor = model._executor
        with closing(executor.open_batch([request] * 32, 32, None)) as batch:
            rows = [batch.admit(number, request) for number in range(32)]
            for row in rows:
                row.tokens.append(row.number)
            expected, _ = executor.look(batch.kernel, batch._start(rows), 48)
            with subprocess.Popen(other, stdout=subprocess.PIPE) as process:
                assert process.stdout.read(1)
                found = [executor.look(batch.kernel, batch._start(rows), 48)[0] for _ in range(5)]
                was_running = process.poll() is None
                process.kill()
    assert was_running and all(np.array_equal(logits, expected) for logits in found)
