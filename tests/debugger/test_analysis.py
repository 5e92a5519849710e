"""The analysis, against answers worked out on paper and on a trace from an H100."""

from dataclasses import replace

import numpy as np
import pytest

from mpkspec.lower.pipeline import lower
from mpkspec.tools.what_if.simulate import simulate_spec
from mpkspec.trace.analysis.lanes import Lanes
from mpkspec.trace.analysis.search import search
from mpkspec.trace.analysis.selection import choose_timeline
from mpkspec.trace.colours import op_colour
from mpkspec.trace.file import load_trace
from mpkspec.trace.findings import findings
from mpkspec.trace.format import Hang, Wait
from mpkspec.trace.hang import explain_hang
from mpkspec.trace.loading.consistency import inconsistency
from mpkspec.trace.profile import load_profile
from mpkspec.trace.simulator import Changes, simulate
from mpkspec.trace.step import State, Step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views import tables
from tests.compatibility.test_traces import ONE_RANK
from tests.debugger.conftest import FIRST_DEMO, HANG
from tests.debugger.small import TIMES, small_trace

# As TIMES, but `side` ends at 165, so that `end` follows it on SM 1 without waiting for `b`.
SLOW_SIDE = [*TIMES[:3], (100, 105, 0, 165), (165, 170, 0, 200)]


def timeline_of(*steps):
    trace = small_trace(*steps)
    assert inconsistency(trace) is None
    return trace.timelines[0]


def test_each_nanosecond_has_one_state():
    step = Step(timeline_of(), 0)
    assert not step.by_sm[:, State.COMMUNICATION].any()
    spent, by_sm = (np.delete(each, State.COMMUNICATION, 1) for each in (step.spent, step.by_sm))
    # Waiting, hand-off, working, starved, and for an SM idle.
    assert spent.tolist() == [
        [0, 10, 30, 0],
        [0, 20, 50, 30],
        [60, 10, 25, 15],
        [0, 5, 20, 0],
        [25, 20, 30, 0],
    ]
    assert by_sm.tolist() == [[60, 20, 55, 15, 50], [25, 45, 100, 30, 0]]


def test_blame_the_critical_path_and_slack():
    step = Step(timeline_of(), 0)
    assert step.blamed[[2, 4]].tolist() == [1, 2]
    assert step.critical_path.tolist() == [1, 2, 4]
    assert step.slack.tolist() == [60, 0, 0, 25, 0]
    assert step.waiters(1).tolist() == [2] and not step.waiters(4).size


def test_the_path_can_run_along_an_sm():
    step = Step(timeline_of(TIMES, SLOW_SIDE), 1)
    assert (step.start_ns, step.length_ns) == (200, 200)
    assert step.critical_path.tolist() == [1, 3, 4]
    assert step.slack.tolist() == [75, 0, 15, 0, 0]


def test_blame_passes_from_a_producer_that_waits_to_what_it_waits_for():
    # `side` and `end` run on a third SM, which waits from 30 on, while `b` waits for `a` until 100.
    trace = small_trace([*TIMES[:3], (0, 10, 0, 30), (30, 170, 0, 200)])
    (timeline,) = trace.timelines
    queues = {"queue": np.array([0, 2, 1, 3, 4]), "queue_start": np.array([0, 2, 3, 5])}
    kind = timeline.kind.model_copy(update={"sms": 3})
    timeline = replace(timeline, kind=kind, tasks=replace(timeline.tasks, **queues))
    waits = set(zip(*(each.tolist() for each in Step(timeline, 0).waits_by_cause), strict=True))
    assert waits == {(2, 1, 60), (4, 2, 50), (4, 1, 70)}
    assert Totals(timeline).caused.tolist() == [0, 130, 50, 0, 0]


def test_totals_by_op():
    rows = tables.by_op(Totals(timeline_of())).as_json()
    in_ns = {
        key: [round(row[key] * 1e3, 6) for row in rows] for key in rows[0] if key.endswith("_us")
    }
    assert in_ns["blamed_us"] == [30, 12.5, 0, 0]
    assert in_ns["cost_us"] == [100, 37.5, 12.5, 25]
    assert in_ns["critical_us"] == [100, 50, 0, 50]
    assert in_ns["floor_us"] == [80, 20, 0, 0]
    assert [row["gb_s"] for row in rows[:2]] == pytest.approx([0.8, 20 / 37.5])


def test_stalls_name_the_op_to_blame():
    first, *_ = tables.stalls(Totals(timeline_of())).as_json()
    assert first == {
        "op": "b",
        "stall": "waiting",
        "us": 0.03,
        "percent": 15,
        "blamed": "a",
        "line": "small.yaml:1",
    }


def test_means_and_comparisons():
    timeline = timeline_of(TIMES, SLOW_SIDE)
    assert Totals(timeline, [0, 1]).critical_share.tolist() == [0, 1, 0.5, 0.5, 1]
    first, *_ = tables.compare(Totals(timeline, [1]), Totals(timeline, [0])).as_json()
    assert first["op"] == "side" and first["change_us"] == first["working_us"] == pytest.approx(
        0.02
    )


def test_lanes_share_out_each_cell():
    lanes = Lanes(Step(timeline_of(), 0))
    cells = lanes.cells(np.array([0, 1, 2]), np.array([0, 100, 200]))
    expected = [[[60, 10, 30, 0, 0], [0, 10, 25, 15, 50]], [[0, 20, 50, 30, 0], [25, 25, 50, 0, 0]]]
    assert np.allclose(np.delete(cells.states, State.COMMUNICATION, 2) * 100, expected)
    a, b, end = map(op_colour, ("a", "b", "end"))
    assert cells.colour.tolist() == [[a, b], [a, end]] and len({a, b, end}) == 3
    _, second, _ = lanes.critical_path(np.array([0, 1, 2]), np.arange(0, 201, 10) + 0.5)
    assert second == (0, slice(9, 10), slice(10, 15), 2)
    assert lanes.tasks_at(np.array([0, 1]), np.array([5, 120, 200])).tolist() == [
        [0, 2, 2],
        [1, 3, 4],
    ]


@pytest.mark.parametrize(
    ("waits", "silent", "expected"),
    [
        (
            [(2, "event", 1, 1), (4, "event", 2, 1)],
            [1],
            ["1 of its 2", "without signalling: `a`, block 1", "never ended: `b`"],
        ),
        ([(1, "tile", 0, 0), (2, "event", 1, 1)], [], ["no weights", "never ended: `a`, block 1"]),
        ([(2, "event", 1, 2)], [], ["too late"]),
        (
            [(0, "step", 0, 0), (1, "step", 0, 0)],
            [1],
            ["Event 0 had 0", "without signalling: `end`"],
        ),
    ],
)
def test_hangs_are_explained(waits, silent, expected):
    timeline = timeline_of()
    waits = [Wait(**dict(zip(Wait.model_fields, wait, strict=True))) for wait in waits]
    hang = Hang(kind="decode", deadline_ns=10**9, waits=waits, silent_sms=silent)
    text = "\n".join(explain_hang(hang, timeline.tasks, timeline.events, timeline.describe))
    assert all(part in text for part in expected) and "signalling: `a`, block 0" not in text


@pytest.mark.parametrize(
    ("path", "kind"),
    [(FIRST_DEMO, "decode"), (FIRST_DEMO, "wide"), (ONE_RANK, "decode"), (ONE_RANK, "prefill")],
)
def test_a_real_trace_adds_up(path, kind):
    totals = Totals(choose_timeline(load_trace(path), kind))
    idle_ns = totals.by_sm[:, State.IDLE].mean()
    assert totals.by_sm.min() >= 0 and np.allclose(totals.by_sm.sum(axis=1), totals.step_ns)
    for table in (tables.by_op, tables.by_line, tables.by_layer):
        rows = [row for row in table(totals).as_json() if row["cost_us"] is not None]
        assert sum(row["cost_us"] for row in rows) * 1e3 + idle_ns == pytest.approx(totals.step_ns)
        assert sum(row["critical_us"] for row in rows) * 1e3 == pytest.approx(totals.step_ns)
    step = Step(totals.timeline, 0)
    assert not step.slack[step.critical_path].any() and np.median(step.slack) > 0


def test_layers_fold_and_bytes_match_the_floor(demo):
    totals = Totals(demo.timelines[0])
    assert [len(total.ops) for total in totals.folds] == [16] * 7 + [1] * 3
    assert sum(total.floor_ns for total in totals.folds) == pytest.approx(totals.floor_ns, rel=1e-3)
    assert [finding.kind for finding in findings(totals)] == ["hand-offs", "op", "op"]


@pytest.mark.parametrize(
    ("op", "together"), [(8, 1), (10, 1), (10, 2), (12, 1), (14, 1), (28, 1), (30, 1)]
)
def test_a_delayed_task_is_the_first_finding(op, together):
    profile = load_profile("h100")
    (timeline,) = simulate_spec(lower("qwen3-0.6b", ["num_hidden_layers=4"]), profile).timelines
    task = timeline.tasks.of_op(op).stop - 1
    delays_ns = {task - 1: 17_000, task: 20_000} if together > 1 else {task: 20_000}
    steps = simulate(timeline, profile, 256, Changes(delays_ns=delays_ns))
    first, *others = findings(Totals(replace(timeline, steps=steps)))
    assert (first.kind, first.task) == ("slow task", task) and first.cost_ns == pytest.approx(
        20_000, rel=0.1
    )
    assert timeline.describe(task) in first.text and all(
        other.kind != "slow task" for other in others
    )


def test_a_worker_with_jobs_is_not_slow_beside_those_without(demo):
    totals = Totals(choose_timeline(demo, "wide"))
    first, *_ = found = findings(totals)
    assert all(finding.kind != "slow task" for finding in found)
    assert first.cause.label == "too few jobs" and "16 of 132 SMs have work" in first.text
    assert totals.timeline.op_of(first.task).name == "down_proj"


def test_search(demo):
    step = Step(demo.timelines[0], 0)

    def found(query):
        return [(op.name, op.layer) for op in map(step.timeline.op_of, search(step, query))]

    assert found("Att") == found("rope") == [("attention", layer) for layer in range(16)]
    assert found("down layer 5") == found("layers.5.mlp.down") == [("down_proj", 5)]
    assert found("llama.yaml:46 layer 2") == [("o_proj", 2)] and not found("nothing")
    assert set(step.timeline.tasks.sm[search(step, "sm 17")]) == {17}


def test_in_a_hang_the_silent_producer_takes_the_blame():
    timeline = load_trace(HANG).timelines[0]
    step, stuck = Step(timeline, 0), [wait.task for wait in timeline.hang.waits]
    (culprit,) = set(step.blamed[stuck])
    assert timeline.describe(culprit).startswith("`down_proj` of layer 2, block 40")
    assert not step.spent[stuck, State.HANDOFF].any()
