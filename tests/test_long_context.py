"""Attention split over the context: on the NumPy backend, in the schedule and in traces."""

import json

import numpy as np
import pytest

import mpkspec
from mpkspec.lower.pipeline import lower
from mpkspec.trace.file import load_trace
from tests import reference
from tests.families import FAMILIES
from tests.shapes import some_tokens, write_spec


@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "gpt2"])
def test_split_attention_matches_transformers(family_checkpoint, name):
    folder, tokens = family_checkpoint(name), some_tokens(20, 331)
    expected = reference.logits(reference.load(folder), tokens)
    with mpkspec.load(folder, device="cpu", sms=13) as model:
        assert reference.error(model.logits(tokens, kind="long"), expected) < 1e-4


def test_a_group_reads_its_cache_once_on_nearly_every_sm():
    lowered = lower("qwen3-8b", ["num_hidden_layers=1"])
    program = lowered.program(lowered.buckets(132)[-1])
    (number,) = (i for i, op in enumerate(program.plan.ops) if op.core.name == "split_attention")
    stream = program.plan.ops[number].core.stream
    assert len(set(program.tasks.sm[program.tasks.of_op(number)])) == 128
    assert stream.splits == stream.group == 16
    assert program.plan.weight_offsets == lowered.plan.weight_offsets


def test_a_short_window_is_never_split():
    for window, splits in ((100, False), (4096, True)):
        buckets = lower("mistral", {"sliding_window": window, "num_hidden_layers": 1}).buckets(132)
        assert ("long" in [bucket.name for bucket in buckets]) == splits


def test_generation_changes_kind_and_the_trace_follows(tmp_path, cli):
    family, params = FAMILIES["mistral-no-window"]
    params = params | {"head_dim": 256, "max_position_embeddings": 999}
    spec, path = write_spec(tmp_path, family, params), tmp_path / "t.mpktrace"
    with mpkspec.load(spec, device="cpu", sms=4) as model:
        switch = model._engine.backend.long_from
        prompt = some_tokens(switch - 2, 331)
        new = model.generate(prompt, 7, trace=path).token_ids
        assert model.logits(prompt + new)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == new
    timelines = {timeline.kind.name: timeline for timeline in load_trace(path).timelines}
    decode, long = timelines["decode"], timelines["long"]
    assert np.array_equal(long.steps.position, switch + np.arange(4)) and len(decode.steps) == 2
    report = json.loads(cli("report", path, "--json")[1])
    assert report["kind"] == "long" and "merge" in [row["op"] for row in report["ops"]]
    assert long.memory_bytes(400).sum() == decode.memory_bytes(400).sum()
    assert "merge" not in cli("report", path, "--kind", "decode")[1]
    assert cli("graph", path, "-o", tmp_path / "g.dot", "--level", "task")[0] == 0


def test_a_simulation_takes_the_kind_that_suits_its_context(cli, tmp_path):
    path = tmp_path / "t.mpktrace"
    arguments = ("--set", "num_hidden_layers=2", "--context", 8000, "--what-if", "merge=free")
    assert cli("simulate", "llama-3.2-1b", *arguments, "-o", path)[0] == 0
    assert [timeline.kind.name for timeline in load_trace(path).timelines] == ["long"]
    assert cli("report", path, "--what-if", "sms=66")[0] == 0
