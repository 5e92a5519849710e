"""Recording the simulator's runs, tried on the CPU, and fitting a profile."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import fitting, recording, simulator_runs
from benchmarks.recording import Load
from benchmarks.rig import Rig
from benchmarks.simulator_runs import FITTED, HELD_OUT, batch, prompt
from mpkspec.lower.pipeline import lower
from mpkspec.tools.what_if.simulate import simulate_spec
from mpkspec.tools.what_if.steps import Batch
from mpkspec.trace.file import load_trace
from mpkspec.trace.profile import ManyRows, load_profile
from mpkspec.trace.step import Step
from tests.test_benchmarks import TINY_DENSE, TINY_EXPERTS


@pytest.fixture
def measured(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "TIMED_STEPS", 5)
    monkeypatch.setattr(recording, "SPAN_STEPS", 2)

    def measure(subject, fitted, held_out):
        monkeypatch.setitem(FITTED, subject, fitted)
        monkeypatch.setitem(HELD_OUT, subject, held_out)
        with closing(Rig(tmp_path, "cpu")) as rig:
            return list(simulator_runs.measure(rig, subject))

    return measure


def test_no_run_is_both_fitted_and_held_out():
    assert not any(set(loads) & set(HELD_OUT.get(subject, ())) for subject, loads in FITTED.items())


def test_fitted_steps_are_traced_and_the_others_only_described(measured, tmp_path):
    fitted = batch(1, 5), batch(3, 5), prompt(40)
    rows = measured(TINY_EXPERTS, fitted, (batch(2, 6), Load("mixed", 2, 5)))
    assert [row.get("bucket") for row in rows] == ["decode", "rows32", "rows128", "rows32", None]
    assert rows[-1]["met"] is False  # two short prompts make no mixed step
    timelines = {own.kind.name: own for own in load_trace(tmp_path / rows[0]["trace"]).timelines}
    for row, live in zip(rows, (1, 3, 40), strict=False):
        steps = timelines[row["bucket"]].steps
        assert steps.number.tolist() == row["steps"] and set(steps.rows) == {live}
    arrays, (number,) = np.load(tmp_path / rows[3]["arrays"]), rows[3]["steps"]
    assert len(arrays[f"chunks-{number}"]) == len(arrays[f"experts-{number}"]) == 2


def test_a_round_is_recorded_with_all_its_drafts(measured, tmp_path):
    (row,) = measured(replace(TINY_DENSE, draft="ngram"), (Load("round", 2, 5),), ())
    _, timeline = load_trace(tmp_path / row["trace"]).timelines
    assert (timeline.kind.name, set(timeline.steps.rows)) == ("round32", {32})


def test_a_fit_finds_the_profile_that_made_its_steps(monkeypatch):
    monkeypatch.setattr(fitting, "ROUNDS", 3)
    usual, matmul = load_profile("h100"), {"task": 700, "tiles": 200}
    tasks = {"rowwise": {"task": 400}, "thin matmul": matmul}
    many_rows = ManyRows(tasks=tasks, **fitting.MANY_ROWS_GUESS | {"handoff_ns": 2200})
    made = usual.model_copy(update={"many_rows": many_rows, "sms": 16, "latency_ns": 100})
    lowered = lower("smollm2-135m", ["num_hidden_layers=3", "vocab_size=2048"])
    traces = (simulate_spec(lowered, made, batches=[Batch.decoding(n, 99)]) for n in (1, 4))
    steps = [Step(trace.timelines[0], 0) for trace in traces]
    found = fitting.calibrate(steps, [step.length_ns for step in steps])
    assert found.cores["matmul"].task_ns == pytest.approx(made.cores["matmul"].task_ns, rel=0.02)
    assert found.many_rows.tasks["rowwise"]["task"] == pytest.approx(400, rel=0.02)
    assert found.many_rows.handoff_ns == pytest.approx(2200, rel=0.1)


def test_no_cost_is_fitted_below_zero():
    counts = np.array([[1.0, 1], [1, 2], [1, 3]])
    fits = (
        fitting.non_negative_fit(counts, np.array(t), np.ones(3)) for t in ([3, 5, 7], [3, 2, 1])
    )
    assert np.allclose(list(fits), [[1, 2], [2, 0]])
