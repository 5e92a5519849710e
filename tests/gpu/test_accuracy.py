"""Every bucket, and steps that mix prompts with decoding, through the accuracy gate."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mpkspec
from mpkspec.engine.request import Logits, Request
from mpkspec.ir.bucket import DECODE, LONG, MANY_ROWS
from tests import reference
from tests.gpu import gate, workloads
from tests.gpu.gate import GATE
from tests.gpu.models import GATED, PLAIN, on
from tests.gpu.references import TransformersReference
from tests.shapes import UNUSUAL, some_tokens

_SEQUENCES = {"rows32": 11, "rows128": 100, "rows2048": 256}


def bucket_of(loaded, name):
    if name not in loaded.backend.buckets:
        pytest.skip(f"this model has no {name} bucket")
    return loaded.backend.buckets[name]


@pytest.mark.parametrize("bucket", (DECODE, LONG, *MANY_ROWS))
@on(*GATED, *PLAIN)
def test_one_sequence(loaded, bucket):
    """From the first token on, so in the `long` bucket also where most parts are empty."""
    tokens = loaded.tokens(331 if loaded.case.in_transformers else 75)
    run = gate.run_twice(loaded.engine, workloads.teacher_forced(tokens, bucket_of(loaded, bucket)))
    assert {step.bucket for step in run.steps} == {bucket}
    assert gate.Comparison(run, loaded.reference).ratio() <= GATE


@pytest.mark.parametrize("rows", [5, 13])
@on("int4", "int4-on-7-sms", "nvfp4-on-7-sms", "qwen3-8b-fp8-4-layers", "qwen3-8b-4-layers")
def test_few_rows(loaded, rows):
    """A thin matmul has other code for up to 8 rows, and for up to 16."""
    request = Request(np.array(loaded.tokens(75)), 0, logits=Logits(0, rows, "rows32"))
    run = gate.run_twice(loaded.engine, workloads.together([request]))
    assert gate.Step("rows32", [rows]) in run.steps
    assert gate.Comparison(run, loaded.reference).ratio() <= GATE


@pytest.mark.parametrize("bucket", MANY_ROWS)
@on(*GATED, *PLAIN)
def test_sequences_that_decode_together(loaded, bucket):
    count = _SEQUENCES[bucket] if loaded.case.in_transformers else 11
    longest = min(150, loaded.model.max_context - 10)
    workload = workloads.decoding_together(loaded.vocabulary, bucket, count, longest)
    run = gate.run_twice(loaded.engine, workload)
    assert gate.Step(bucket, [1] * count) in run.steps
    assert gate.Comparison(run, loaded.reference).ratio() <= GATE


@on(*GATED)
def test_a_long_context(loaded):
    """The prompt takes two steps, of which the second has a history, and ends within a job."""
    tokens, ratios = loaded.tokens(2400), {}
    for name, bucket in loaded.backend.buckets.items():
        workload = workloads.teacher_forced(tokens, bucket, first=2333)
        print(name, end=": ")
        ratios[name] = gate.ratio(loaded.engine, loaded.reference, workload)
    assert all(ratio <= GATE for ratio in ratios.values()), ratios


@on(*GATED)
def test_mixed_steps(loaded, monkeypatch):
    """With no cap on the time that a prompt may keep the others waiting, whatever the model."""
    scheduler = loaded.engine.scheduler
    monkeypatch.setattr(scheduler, "costs", replace(scheduler.costs, row_s=0, attended_token_s=0))
    run = gate.run_twice(loaded.engine, workloads.mixed(loaded.vocabulary))
    mixed = [step.chunks for step in run.steps if min(step.chunks) == 1 < max(step.chunks)]
    assert set(map(sum, mixed)) >= set(workloads.MIXED_ROWS)
    comparison = gate.Comparison(run, loaded.reference)
    decoding = comparison.ratio(lambda logits: logits.rows == 1)
    prompts = comparison.ratio(lambda logits: logits.rows > 1)
    assert decoding <= GATE and prompts <= GATE


@pytest.mark.alone
@on("qwen3-8b-4-layers")
def test_a_context_of_32768_tokens(loaded, monkeypatch):
    # Given grouped heads in float32, torch would form every score at once.
    monkeypatch.setattr(
        "transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_, **__: False
    )
    tokens = loaded.tokens(32_768 + 64)
    workload = workloads.teacher_forced(tokens, loaded.backend.buckets["long"], first=32_768)
    assert gate.ratio(loaded.engine, loaded.reference, workload) <= GATE


@pytest.mark.parametrize("mistake", ["wrong rope base", "dropped norm weight"])
@on("dense")
def test_the_gate_catches_a_mistake(loaded, mistake):
    """The reference makes it, which needs no other kernel."""
    case = loaded.case
    if mistake == "wrong rope base":
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 20000.0}}
        case = replace(case, params=case.params | rope)
    other = TransformersReference.with_random_weights(case, loaded.lowered)
    for model in other.models if mistake == "dropped norm weight" else ():
        for layer in model.model.layers:
            layer.self_attn.k_norm.weight.data.fill_(1)
    workload = workloads.teacher_forced(loaded.tokens(139), loaded.backend.buckets["rows128"])
    assert gate.ratio(loaded.engine, other, workload) > GATE


@pytest.mark.extended
def test_trained_weights(request):
    """MPKSPEC_TEST_TRAINED may name a slice that tests/trained_slice.py made, for use offline."""
    folder = Path(os.environ.get("MPKSPEC_TEST_TRAINED") or request.getfixturevalue("smollm2"))
    config = json.loads((folder / "config.json").read_text())
    overrides = {name: config[name] for name in ("num_hidden_layers", "vocab_size")}
    tokens = some_tokens(200, config["vocab_size"])
    against = TransformersReference.of_checkpoint(folder)
    with mpkspec.load("smollm2-135m", folder, "cuda", overrides=overrides) as model:
        for bucket in list(model._engine.backend.buckets.values()):
            workload = workloads.teacher_forced(tokens, bucket)
            assert gate.ratio(model._engine, against, workload) <= GATE


@on("unusual")
def test_unusual_steps_match_the_cpu(loaded):
    """transformers has no such model, so the bound is ten roundings to bfloat16's eight bits."""
    tokens = loaded.tokens(43)
    with mpkspec.load(UNUSUAL, device="cpu") as cpu:
        expected = cpu.logits(tokens)
    for bucket in loaded.case.buckets:
        error = reference.error(loaded.model.logits(tokens, kind=bucket), expected)
        print(bucket, error)
        assert error < 10 * 2**-9


@on("equal-router-logits")
def test_equal_router_logits(loaded):
    for bucket in loaded.case.buckets:
        assert loaded.model.logits([0, 1], kind=bucket).tolist() == [[0.25, 0.25, 0, 0]] * 2


@on("rtx3090", "rtx5090")
def test_an_imitated_card_runs_that_cards_code(loaded):
    has_bulk_copies = int(loaded.case.card == "rtx5090")
    for kernel in loaded.backend.kernels.values():
        text, resources = kernel.kernel.source.listing.text, kernel.kernel.source.resources
        assert f"HAS_BULK_COPIES = {has_bulk_copies}" in text and "HAS_WGMMA = 0" in text
        assert resources.shared_bytes < 99 * 1024
