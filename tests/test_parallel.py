"""Tensor parallelism in the compiler and on the NumPy backend."""

from dataclasses import replace

import numpy as np
import pytest

import mpkspec
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.tensor_files import FileEntry
from mpkspec.ir import expr
from mpkspec.ir.records import STEP_EVENT
from mpkspec.lower.pipeline import lower
from mpkspec.lower.schedule.verify import VerifyError, verify
from tests import plain, reference
from tests.buckets import engine_of, in_every_bucket, program_of
from tests.families import DIVISIBLE
from tests.random_specs import SEEDS, VOCABULARY, write_random_spec
from tests.shapes import some_tokens, write_spec
from tests.test_schedule import any_allowed_order

GATE = 1e-4
TOKENS = some_tokens(19, 331)
DENSE, EXPERTS = "divisible-qwen3", "divisible-qwen3_moe"

# Not of any family: a gate from one number, a sum of two branches, and keys that feed a product.
UNUSUAL = """\
model:
  - x: {op: embed, in: tokens, weight: table, rows: 331, size: 24}
  - q: {op: linear, in: x, weight: q, size: 32}
  - q: {op: layer_norm, in: q, weight: q_norm, eps: 1e-5, bias: true}
  - k: {op: linear, in: x, weight: k, size: 8, bias: true}
  - a: {op: attention, q: q, k: k, v: k * 2, head_dim: 4, sinks: sinks}
  - one: {op: linear, in: a, weight: one, size: 24, bias: true}
  - two: {op: linear, in: tanh(k), weight: two, size: 24}
  - gate: {op: linear, in: x, weight: gate, size: 1}
  - y: (1 - one / 3 - two) * sigmoid(gate)
  - x: x + y * tanh(y)
  - logits: {op: linear, in: x, weight: head, size: 331, bias: true}
  - logits: tanh(logits / 2)
"""


def spec_of(folder, name, **changes):
    family, settings = DIVISIBLE[name]
    return write_spec(folder, family, settings | changes)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", DIVISIBLE)
def test_a_family_matches_transformers(family_checkpoint, name, ranks):
    folder = family_checkpoint(name)
    expected = reference.logits(reference.load(folder), TOKENS)
    with mpkspec.load(folder, device="cpu", tensor_parallel=ranks, sms=2) as model:
        if name in (DENSE, EXPERTS):
            found = in_every_bucket(model._engine, TOKENS)
        else:
            found = {"prefill": model.logits(TOKENS)}
    for logits in found.values():
        assert reference.error(logits, expected[-len(logits) :]) < GATE


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_an_unusual_spec(spec_file, ranks):
    lowered = lower(spec_file(UNUSUAL), ranks=ranks)
    expected = plain.Evaluation(lowered.used, RandomWeights(0), np.array(TOKENS)).logits
    for logits in in_every_bucket(engine_of(lowered, 3), TOKENS).values():
        assert reference.error(logits, expected[-len(logits) :]) < GATE
    assert sum("all_reduce" in op.name for op in lowered.plan.ops) == 4  # x, two means, and y


NORM_OF_DIVIDED_COLUMNS = """\
model:
  - x: {op: embed, in: tokens, weight: table, rows: 331, size: 24}
  - h: {op: linear, in: x, weight: h, size: 32}
  - r: {op: route, in: x, top: 2}
  - y:
      op: experts
      route: r
      prefix: experts.$expert
      steps:
        - n: {op: layer_norm, in: h, weight: norm, eps: 0.01}
        - out: {op: linear, in: n, weight: out, size: 24}
  - logits: {op: linear, in: y, weight: head, size: 331}
"""


def test_experts_that_read_a_sum_over_the_ranks(spec_file):
    lowered = lower(spec_file(NORM_OF_DIVIDED_COLUMNS), ranks=2)
    expected = plain.Evaluation(lowered.used, RandomWeights(0), np.array(TOKENS)).logits
    for logits in in_every_bucket(engine_of(lowered, 3), TOKENS).values():
        assert reference.error(logits, expected) < GATE


def test_random_specs_are_divided_or_refused(tmp_path):
    divided = 0
    for seed in SEEDS:
        path, tokens = write_random_spec(tmp_path, seed), np.array(some_tokens(9, VOCABULARY))
        for ranks in (2, 3):
            try:
                lowered = lower(path, ranks=ranks)
            except mpkspec.SpecError as error:
                assert f"{ranks} ranks cannot share" in str(error)
                continue
            expected = plain.Evaluation(lowered.used, RandomWeights(0), tokens).logits
            engine = engine_of(lowered, 2)
            for bucket in ("decode", "rows32"):
                assert reference.error(engine.teacher_force(tokens, bucket)[0], expected) < GATE
            divided += 1
    assert divided


@pytest.mark.parametrize("name", [DENSE, EXPERTS])
def test_every_rank_holds_the_same_bits_in_any_order(tmp_path, name):
    """One rank runs as far ahead as its events let it, over buffers that are reused."""
    engine = engine_of(
        lower(spec_of(tmp_path, name, num_hidden_layers=4, layer_types=None), ranks=4), 3
    )
    backend, (expected, _) = engine.backend, engine.teacher_force(TOKENS, "rows128")
    for order in (any_allowed_order(1, False), any_allowed_order(0, True)):
        backend.order = order
        assert np.array_equal(engine.teacher_force(TOKENS, "rows128")[0], expected)

    engine.teacher_force([5], "decode")
    memory, program = backend._loaded["decode"].memory, backend.program("decode")
    for op in (op for op in program.plan.ops if expr.received(*op.core.expressions)):
        held = memory._buffers[op.members[-1]][..., : op.members[-1].size]
        assert np.isfinite(held).all() and (held == held[0]).all()


def test_generation_is_that_of_one_rank(family_checkpoint):
    def generated(ranks):
        with mpkspec.load(family_checkpoint(EXPERTS), device="cpu", tensor_parallel=ranks) as model:
            batch = model.generate([TOKENS, TOKENS[:4]], 6, temperature=0.8, seed=1)
            return [one.token_ids for one in (model.generate(TOKENS, 6), *batch)]

    assert generated(2) == generated(1)


@pytest.mark.parametrize(
    ("spec", "ranks"), [("qwen3-8b", 8), ("qwen3-30b-a3b", 4), ("qwen3-0.6b", 2)]
)
def test_a_rank_holds_its_share_and_a_layer_has_two_exchanges(spec, ranks):
    whole, divided = (lower(spec, {"num_hidden_layers": 2}, n).plan for n in (1, ranks))
    assert whole.weight_bytes <= ranks * divided.weight_bytes < 1.03 * whole.weight_bytes
    kv_heads = next(iter(whole.state_places)).heads
    assert divided.page_bytes * min(ranks, kv_heads) == whole.page_bytes
    names = [op.name for op in divided.ops]
    assert (names.count("all_reduce"), names.count("all_gather")) == (2 * 2 + 1, 1)


@pytest.mark.parametrize(
    ("overrides", "ranks", "cause", "help"),
    [
        ({}, 2, "2 ranks cannot share 9 query heads", "divided by 3"),
        ({"num_attention_heads": 6, "head_dim": 8}, 2, "3 KV heads", "divided by 3 or 6"),
        ({"intermediate_size": 1000}, 3, "the 1000 columns of `gate`", "run it on one GPU"),
    ],
)
def test_a_split_that_cannot_work(overrides, ranks, cause, help):
    with pytest.raises(mpkspec.SpecError) as refusal:
        lower("smollm2-135m", overrides, ranks)
    assert cause in str(refusal.value) and help in str(refusal.value)
    assert "llama.yaml" in str(refusal.value)


def test_the_spec_sets_the_ranks_and_the_caller_overrides_it(spec_file):
    spec = spec_file("extends: qwen3-0.6b\nparams: {num_hidden_layers: 1}\nparallel: {tensor: 4}")
    assert [lower(spec, ranks=n).plan.ranks for n in (None, 1, 2)] == [4, 1, 2]
    assert lower(spec_file(f"extends: {spec}\nparallel: null", "one.yaml")).plan.ranks == 1
    for wrong in (0, 9, True, 2.0):
        with pytest.raises(mpkspec.InputError, match="from 1 to 8 ranks"):
            lower(spec, ranks=wrong)
    with pytest.raises(mpkspec.SpecError, match="tensor"):
        lower(spec_file("extends: qwen3-0.6b\nparallel: {tensor: 9}"))


@pytest.mark.parametrize("bucket", ["decode", "rows32"])
def test_the_verifier_needs_each_event_that_is_shared(tmp_path, bucket):
    program = program_of(lower(spec_of(tmp_path, DENSE), ranks=2), bucket, 3)
    shared, before_sampling = program.events.shared, program.events.wait[-1]
    assert len(shared) > 6 and (before_sampling in shared) == (bucket == "decode")
    for event in shared[shared != before_sampling]:
        local = replace(program.events, shared=shared[shared != event])
        cause = "on one rank during this on another" if event == STEP_EVENT else "on a peer"
        with pytest.raises(VerifyError, match=cause):
            verify(replace(program, events=local))


def test_the_verifier_catches_a_put_over_what_a_peer_may_be_reading(tmp_path, monkeypatch):
    monkeypatch.setattr("mpkspec.lower.schedule.place._WAVES_BEFORE_REUSE", 99)
    program = program_of(lower(spec_of(tmp_path, DENSE), ranks=2), "rows128", 3)
    first, second = [value for value in program.plan.buffers if value.ranks > 1][1:3]
    buffers = program.plan.buffers | {second: program.plan.buffers[first]}
    with pytest.raises(VerifyError, match=r"the write of .* before the read of .* on a peer"):
        verify(replace(program, plan=replace(program.plan, buffers=buffers)))


def test_the_large_specs_have_the_published_parameter_counts():
    counts = [lower(name).graph.parameters for name in ("llama-3.1-70b", "qwen3-32b")]
    assert counts == [70_553_706_496, 32_762_123_264]


def test_a_rank_copies_only_its_own_part_of_a_file(family_checkpoint, monkeypatch):
    def counted(name):
        def read(*args):
            before, data = copied[0], real(*args)
            copied[0] = max(copied[0], before + data.nbytes)  # one of them may call the other
            return data

        real = getattr(FileEntry, name)
        monkeypatch.setattr(FileEntry, name, read)

    folder, copied = family_checkpoint(DENSE), [0]
    counted("rows"), counted("block")
    mpkspec.load(folder, device="cpu", tensor_parallel=2).close()
    assert 0.9 < copied[0] / (folder / "model.safetensors").stat().st_size < 1.1
