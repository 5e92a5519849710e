"""The code and the ring of other cards, on this one."""

from functools import partial

import numpy as np
import pytest
from mpkspec.runtime.gpu_batch import GpuBatch

import mpkspec
from mpkspec.device.cuda.driver import Device
from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.emit.tables import task_table
from mpkspec.ir.gpu import CARDS
from mpkspec.ir.records import CLAIMS_ATTENTION
from tests.gpu import gate, test_runtime
from tests.shapes import REAL, some_tokens, write_spec

VOCABULARY = 4099
PROMPT = some_tokens(300, VOCABULARY)
PROMPTS = [PROMPT[: 3 + 25 * row] for row in range(12)]


@pytest.fixture
def imitate(monkeypatch, device):
    """Makes models load as on the named card, and gives as many of its SMs as there are here."""

    def choose(name):
        monkeypatch.setattr("mpkspec.device.open.Device", partial(Device, CARDS[name]))
        return min(CARDS[name].sms, device.gpu.sms)

    return choose


@pytest.fixture
def dense(tmp_path):
    """Its tests share their kernels. The MLP's width fills neither a tile nor a job."""
    family, params = REAL["Qwen3-4B"]
    smaller = {"num_hidden_layers": 3, "vocab_size": VOCABULARY, "intermediate_size": 2113}
    return write_spec(tmp_path, family, params | smaller)


@pytest.fixture
def model(imitate, dense):
    with mpkspec.load(dense, device="cuda", sms=imitate("rtx3090"), deadline_s=0.5) as loaded:
        source = loaded._executor.kernels["decode"].kernel.source
        assert "HAS_BULK_COPIES = 0" in source.listing.text and source.ring_slots <= 5
        yield loaded


@pytest.mark.parametrize(
    ("card", "length", "steps"),
    [
        ("rtx3090", 2400, "decode prefill long wide"),
        ("rtx3090", 150, "batch32"),
        ("rtx5090", 2400, "decode prefill wide"),
    ],
)
def test_a_dense_model(imitate, dense, card, length, steps):
    """2,400 tokens take two wide steps, and the second ends part-way through a job."""
    tokens = some_tokens(length, VOCABULARY)
    ratios = gate.ratios_in_memory(dense, tokens, steps=steps.split(), sms=imitate(card))
    assert max(ratios) <= gate.GATE


def test_a_model_with_experts(imitate, tmp_path):
    family, params = REAL["Qwen3-30B-A3B"]
    params = params | {"num_hidden_layers": 2, "vocab_size": VOCABULARY}
    spec, steps = write_spec(tmp_path, family, params), ["decode", "prefill", "long", "batch8"]
    ratios = gate.ratios_in_memory(spec, PROMPT[:203], params, steps, imitate("rtx3090"))
    assert max(ratios) <= gate.GATE


def test_generation_follows_the_logits(model):
    """One launch takes many steps, and each reads the cache that other SMs wrote in the last."""
    new = model.generate(PROMPT, 150).token_ids
    assert gate.shortfall(model, PROMPT, new) <= 3 * gate.NEAR_TIE


def test_claimed_jobs_give_the_same_tokens_as_dealt_ones(model, monkeypatch):
    found = []
    for claims in (0, CLAIMS_ATTENTION):
        monkeypatch.setattr(GpuBatch, "claims_jobs", lambda *_, claims=claims: claims)
        found.append([result.token_ids for result in model.generate(PROMPTS, 20)])
    assert found[0] == found[1]


@pytest.mark.parametrize("kind", ["decode", "wide", "batch32"])
def test_a_missed_deadline_leaves_the_gpu_usable(model, device, monkeypatch, kind):
    """A task keeps its signals, so loaders are stopped with full rings and in their own waits."""
    monkeypatch.setattr(GpuBatch, "claims_jobs", lambda *_: CLAIMS_ATTENTION)

    def tokens():
        if kind == "batch32":
            return [result.token_ids for result in model.generate(PROMPTS, 5)]
        return model.generate(PROMPT, 5).token_ids

    expected, kernel = tokens(), model._executor.kernels[kind]
    table = task_table(kernel.program, kernel.kernel.source)
    broken, signalling = table.copy(), np.flatnonzero(table["signal_count"])
    broken["signal_count"][signalling[len(signalling) // 2 + 3]] = 0
    device.write(kernel.arguments["tasks"], broken)
    with pytest.raises(DeadlineError):
        tokens()
    device.write(kernel.arguments["tasks"], table)
    assert tokens() == expected


def test_an_interrupt_cancels_the_kernel(model, device):
    test_runtime.test_an_interrupt_cancels_the_kernel(model, device)
