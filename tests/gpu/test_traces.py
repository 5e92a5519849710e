"""A trace that a GPU records holds the steps that ran, and changes no token."""

import json

import numpy as np

from mpkspec.trace.file import load_trace
from mpkspec.trace.format import ENDED, READY
from tests.gpu.loaded import short_launches
from tests.gpu.models import on
from tests.gpu.workloads import ragged_requests


def steps_by_bucket(path):
    return {timeline.kind.name: timeline.steps for timeline in load_trace(path).timelines}


@on("dense")
def test_tasks_come_after_their_producers(loaded, tmp_path, monkeypatch):
    """A polled result may be seen before its task has ended, and a later part of an attention
    does not look at the new key."""
    monkeypatch.setattr("mpkspec.trace.record._MOST_RECORDS", 5000)
    model, prompt = loaded.model, loaded.tokens(59)
    expected = model.generate(prompt, 160).token_ids
    assert model.generate(prompt, 160, trace=tmp_path / "t").token_ids == expected
    trace = load_trace(tmp_path / "t")
    assert trace.manifest.measured_on == "gpu" and trace.manifest.tick_ns > 0
    decode = trace.timelines[0]
    assert 1 < len(decode.steps) < 159 and decode.steps.position[-1] == 59 + 158
    for timeline in trace.timelines:
        cores = [timeline.manifest.ops[op].core for op in timeline.tasks.op]
        times, events = timeline.steps.times, timeline.events
        for task in np.flatnonzero(events.wait):
            polls = timeline.kind.polls and cores[task] not in ("shortlist", "advance")
            before = times[:, events.producers(events.wait[task]), READY if polls else ENDED]
            after = before.min(axis=1) if cores[task] == "split_attention" else before.max(axis=1)
            assert (times[:, task, READY] >= after).all(), timeline.describe(task)


@on("dense")
def test_short_launches_and_a_change_of_kernel(loaded, tmp_path):
    switch = loaded.backend.long_from
    with short_launches(loaded.backend, 3):
        loaded.model.generate(loaded.tokens(switch - 10), 31, trace=tmp_path / "t")
    steps = steps_by_bucket(tmp_path / "t")
    assert steps["rows2048"].rows.tolist() == [switch - 10]
    assert steps["decode"].position.tolist() == list(range(switch - 10, switch))
    assert steps["long"].position.tolist() == list(range(switch, switch + 20))


@on("dense")
def test_a_stop_string_keeps_the_steps_that_ran(model, tmp_path):
    new = model.generate([1, 2, 3], 8).token_ids
    stopped = model.generate([1, 2, 3], 9000, stop=f" {new[5]} ", trace=tmp_path / "t")
    assert stopped.finish_reason == "stop" and stopped.token_ids == new[: len(stopped.token_ids)]
    assert 1 <= len(steps_by_bucket(tmp_path / "t")["decode"]) < 9000


@on("dense")
def test_a_list_of_prompts(loaded, cli, tmp_path):
    prompts = [request.prompt.tolist() for request in ragged_requests(loaded.vocabulary, 12)]
    results = loaded.model.generate(prompts, 9, trace=tmp_path / "t")
    untraced = loaded.model.generate(prompts, 9)
    assert [result.token_ids for result in untraced] == [result.token_ids for result in results]
    steps = steps_by_bucket(tmp_path / "t")
    assert steps["rows2048"].rows.tolist() == [sum(map(len, prompts))]
    assert steps["rows32"].rows.tolist() == [12] * 8
    for bucket in ("rows32", "rows2048"):
        assert f"{bucket} step" in cli("report", tmp_path / "t", "--kind", bucket)[1]


@on("qwen3_moe")
def test_experts(loaded, tmp_path):
    prompt = loaded.tokens(11)
    expected = loaded.model.generate(prompt, 9).token_ids
    with short_launches(loaded.backend, 3):
        assert loaded.model.generate(prompt, 9, trace=tmp_path / "t").token_ids == expected
    _, experts = loaded.engine.teacher_force(np.array(prompt), "rows32")
    steps = steps_by_bucket(tmp_path / "t")
    assert np.array_equal(steps["rows32"].experts[0, :11], experts)
    decoded = steps["decode"].experts
    assert decoded.shape == (8, 1, 6) and len(np.unique(decoded, axis=0)) > 1


@on("two-ranks", "two-cards")
def test_every_rank(loaded, cli, tmp_path):
    prompt = loaded.tokens(70)
    expected = loaded.model.generate(prompt, 20).token_ids
    assert loaded.model.generate(prompt, 20, trace=tmp_path / "t").token_ids == expected
    for timeline in load_trace(tmp_path / "t").timelines:
        assert set(timeline.tasks.rank.tolist()) == {0, 1} and len(timeline.events.shared) > 4
    assert json.loads(cli("report", tmp_path / "t", "--json")[1])
