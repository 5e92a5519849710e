"""Faults injected on a real GPU come out of the debugger under their own names."""

import json

import pytest

import mpkspec
from mpkspec.trace.file import load_trace
from mpkspec.trace.step import Step
from tests.gpu.injector import delayed, losing, task_of
from tests.gpu.models import WITH_DELAYS, on

pytestmark = pytest.mark.alone


@pytest.mark.parametrize(
    ("op", "layer", "written"),
    [("attention", 3, "op: attention"), ("k_proj", 9, "k_proj"), ("down_proj", 15, "down_proj")],
)
@on(*WITH_DELAYS)
def test_an_injected_delay_is_the_first_finding(loaded, cli, tmp_path, op, layer, written):
    task = task_of(loaded.backend.program("decode"), op, layer, 11)
    with delayed(loaded.engine, "decode", task, 30_000):
        loaded.model.generate([1, 2, 3], 20, trace=tmp_path / "t")
    first = json.loads(cli("report", tmp_path / "t", "--json")[1])["findings"][0]
    assert (first["task"], first["op"], first["layer"]) == (task, op, layer)
    name, line = first["line"].split(":")
    source = next(s for s in loaded.lowered.spec.sources if s.name == name)
    assert written in source.text.split("\n")[int(line) - 1]
    assert 24 < first["cost_us"] < 36


@pytest.mark.parametrize(
    ("bucket", "op", "layer", "nth", "lost"),
    [
        ("decode", "down_proj", 2, 40, "writing"),
        ("decode", "k_proj", 7, 5, "writing"),
        ("rows32", "k_proj", 0, 5, "signalling"),
        ("decode", "logits", None, 9, "signalling"),
        ("decode", "sample", None, 0, "signalling"),
    ],
)
@on("llama-3.2-1b")
def test_a_lost_result_names_its_producer(loaded, cli, tmp_path, bucket, op, layer, nth, lost):
    model, program = loaded.model, loaded.backend.program(bucket)
    expected, task = model.generate([1, 2, 3], 5).token_ids, task_of(program, op, layer, nth)
    with losing(loaded.engine, bucket, task, lost), pytest.raises(mpkspec.RunError) as raised:
        model.generate([1, 2, 3], 5, trace=tmp_path / "t")

    culprit = f"ended without {lost}: {program.describe(task)}"
    assert culprit in str(raised.value) and culprit in cli("report", tmp_path / "t")[1]
    (timeline,) = (timeline for timeline in load_trace(tmp_path / "t").timelines if timeline.hang)
    step = Step(timeline, len(timeline.steps) - 1)
    assert timeline.kind.name == bucket and not step.finished.all() and step.length_ns < 5e6
    assert model.generate([1, 2, 3], 5).token_ids == expected


@on(*WITH_DELAYS)
def test_a_deadline_too_short_leaves_the_gpu_usable(loaded, monkeypatch, tmp_path):
    expected = loaded.model.generate([1], 5).token_ids
    with delayed(loaded.engine, "decode", 700, 1_000_000), monkeypatch.context() as patch:
        patch.setattr(loaded.backend.launcher, "deadline_s", 1e-9)
        with pytest.raises(mpkspec.RunError, match="SMs stuck"):
            loaded.model.generate([1], 5, trace=tmp_path / "t")
    assert load_trace(tmp_path / "t").manifest.hang
    assert loaded.model.generate([1], 5).token_ids == expected
