"""The debugger on several ranks: on paper, on a trace from a shared H100, and simulated."""

import json
import math
import os
from dataclasses import replace

import numpy as np
import pytest

import mpkspec
from mpkspec import InputError
from mpkspec.lower.pipeline import lower
from mpkspec.tools.report import choose_timeline, make_report, report_json, report_lines
from mpkspec.tools.subjects import open_subject
from mpkspec.tools.what_if.oracle import Oracle
from mpkspec.tools.what_if.simulate import simulate_spec
from mpkspec.trace.analysis.exchanges import exchanges
from mpkspec.trace.analysis.lanes import Lanes
from mpkspec.trace.analysis.search import search
from mpkspec.trace.clocks import aligned
from mpkspec.trace.file import load_trace
from mpkspec.trace.findings import findings
from mpkspec.trace.format import ENDED, READY, STAMPS, STARVED, Hang, Wait
from mpkspec.trace.hang import explain_hang
from mpkspec.trace.loading.consistency import inconsistency
from mpkspec.trace.profile import Profile
from mpkspec.trace.simulator import Changes, simulate
from mpkspec.trace.step import State, Step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views import tables
from mpkspec.trace.views.op_graph import op_graph
from mpkspec.trace.views.perfetto import write_perfetto
from mpkspec.trace.views.task_graph import task_graph
from mpkspec.tui.app import Viewer
from tests.compatibility.test_traces import TWO_RANKS
from tests.debugger.small_ranks import TIMES, two_ranks
from tests.debugger.test_simulator import H100, ideal
from tests.debugger.test_viewer import SNAPSHOTS, in_a_loop, press

SPEC, SHORT = "qwen3-0.6b", ["num_hidden_layers=2"]


@pytest.fixture(scope="module")
def real():
    return load_trace(TWO_RANKS)


def on_paper(*steps, **layout):
    trace = two_ranks(*steps, **layout)
    assert inconsistency(trace) is None
    return trace.timelines[0]


def simulated(what_if, profile=H100):
    trace = simulate_spec(lower(SPEC, SHORT), profile, what_if=what_if)
    assert inconsistency(trace) is None
    return trace.timelines[0]


def assert_adds_up(totals):
    assert totals.by_sm.min() >= 0 and np.allclose(totals.by_sm.sum(axis=1), totals.step_ns)
    rows, idle_ns = tables.by_op(totals).as_json(), totals.by_sm[:, State.IDLE].mean()
    assert sum(row["cost_us"] for row in rows) * 1e3 + idle_ns == pytest.approx(totals.step_ns)
    on_path_ns = sum(row["critical_us"] for row in rows) * 1e3
    assert on_path_ns == pytest.approx(totals.step_ns, rel=1e-3)


def test_communication_begins_when_the_own_rank_has_ended():
    step = Step(on_paper(), 0)
    # Waiting, communication, hand-off, working, starved, and for an SM idle.
    assert step.spent[[0, 4, 5, 6]].tolist() == [
        [0, 10, 0, 30, 0],
        [20, 70, 0, 10, 0],
        [20, 20, 0, 40, 0],
        [0, 0, 10, 20, 0],
    ]
    assert step.barrier_ns.tolist() == [30, 0]
    assert step.by_sm[:2].tolist() == [[20, 110, 10, 60, 0, 0], [0, 40, 0, 50, 0, 110]]
    cells = Lanes(step).cells(np.arange(5), np.array([0, 185, 200]))
    assert np.allclose(np.einsum("rcs,c->rs", cells.states, [185, 15]), step.by_sm)
    assert_adds_up(Totals(step.timeline))


def test_the_critical_path_crosses_ranks_and_the_slowest_ends_the_step():
    slow_first = [*TIMES[:6], (140, 150, 0, 230), TIMES[7]]
    timeline = on_paper(slow_first, TIMES)
    step = Step(timeline, 0)
    assert step.critical_path.tolist() == [3, 4, 6] and step.slack[[0, 7]].tolist() == [60, 30]
    assert Totals(timeline, [0]).critical[4].tolist() == [0, 30, 0, 10, 0]
    assert (Step(timeline, 1).start_ns, Step(timeline, 1).length_ns) == (230, 200)


def test_overlap_counts_the_share_of_sms_at_work_but_not_the_receivers():
    overlap = Totals(on_paper()).overlap()
    assert (overlap.window_ns, overlap.hidden_ns, overlap.exposed_ns) == (90, 30, 60)
    assert (overlap.bytes, overlap.skew_ns, overlap.tail_ns) == (64, 40, 30)
    assert (overlap.byte_window_ns, overlap.byte_hidden_ns) == (60, (30 + 15 + 5) / 4)


def test_an_early_put_does_not_lower_the_exposed_time():
    usual, early = (Totals(on_paper([(0, 10, 0, ns), *TIMES[1:]])).overlap() for ns in (40, 12))
    assert early.exposed_ns > usual.exposed_ns
    assert early.byte_hidden_share < early.hidden_share


def test_each_gpu_has_its_own_floor():
    apart, sharing = (Totals(on_paper(shared_gpu=shared)).folds[0] for shared in (False, True))
    assert (apart.floor_ns, sharing.floor_ns) == (80, 160)


def test_ranks_that_run_different_programs_are_refused():
    trace = two_ranks()
    trace.timelines[0].tasks.last[3] += 1
    assert inconsistency(trace) == "the ranks run different programs"


def test_a_hang_names_the_ranks():
    timeline, wait = on_paper(), Wait(task=4, awaited="event", event=1, seen=3)
    hang = Hang(kind="decode", deadline_ns=10**9, waits=[wait], silent_sms=[3])
    text = "\n".join(explain_hang(hang, timeline.tasks, timeline.events, timeline.describe))
    assert "without signalling: `a`, block 1, on SM 1 of rank 1" in text
    assert text.endswith("1 of rank 0, 0 of rank 1.")


def test_perfetto_has_a_process_for_each_gpu(tmp_path):
    write_perfetto(on_paper(), None, tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"][:5] for e in events if e["name"] == "process_name"}
    assert names == {1: "GPU 0", 2: "GPU 1"}
    assert [(e["pid"], e["args"]["put_bytes"]) for e in events if e["name"] == "a"] == [
        (pid, 32) for pid in (1, 1, 2, 2)
    ]
    waits_us = sum(e["dur"] for e in events if e["name"] == "communication")
    assert waits_us == pytest.approx((4 * 10 + 70 + 20 + 2 * 30) / 1e3)


def test_a_real_trace_adds_up_and_its_puts_overlap_the_product(real):
    totals = Totals(real.timelines[0])
    assert_adds_up(totals)
    assert sum(total.floor_ns for total in totals.folds) == pytest.approx(totals.floor_ns, rel=1e-3)
    (down,) = (row for row in tables.exchanges(totals).as_json() if row["op"] == "down_proj")
    assert (down["count"], down["kilobytes"]) == (36, pytest.approx(36 * 4096 * 4 / 1e3))
    assert 10 < down["by_byte_percent"] < down["hidden_percent"] < 60
    assert Oracle(totals).before_ns == pytest.approx(totals.step_ns, rel=0.05)


def test_search_and_graphs_know_the_ranks(real):
    step = Step(timeline := real.timelines[0], 0)
    assert set(timeline.tasks.sm[search(step, "sm 3")]) == {3, 69}
    assert set(timeline.tasks.sm[search(step, "rank 1 sm 3")]) == {69}
    puts = [timeline.op_of(task).name for task in search(step, "put layer 2")]
    assert puts == ["o_proj", "down_proj"]
    assert op_graph(timeline, 2, None).source.count("puts 16.38 kB to each peer") == 3
    assert "blocks 0..767, 66 tasks of rank 1" in task_graph(timeline, 2, None).source


def test_the_report_speaks_of_communication_only_with_several_ranks(demo):
    several, one = (make_report(Totals(t), (), None) for t in (on_paper(), demo.timelines[0]))
    data, text = report_json(several), " ".join(" ".join(report_lines(several, ())).split())
    assert sum(data["states_us"].values()) == pytest.approx(data["step_us"])
    assert (data["communication"]["exposed_us"], data["sms"][3]["rank"]) == (0.06, 1)
    assert "2 x 2 SMs" in text and "Work hides 33%, or 21% for the average byte" in text
    text = json.dumps(report_json(one)) + "".join(report_lines(one, ()))
    assert not any(word in text for word in ("comm.", "communication", "exchanges", "rank"))


def test_a_trace_from_the_cpu_adds_up(tmp_path):
    small = {"num_hidden_layers": 1, "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
    options = {"weights": "random", "device": "cpu", "tensor_parallel": 2, "sms": 4}
    with mpkspec.load(SPEC, overrides=small, **options) as model:
        model.generate([1, 2, 3], max_new_tokens=3, ignore_eos=True, trace=tmp_path / "t")
    trace = load_trace(tmp_path / "t")
    assert_adds_up(totals := Totals(choose_timeline(trace)))
    prompt = Totals(choose_timeline(trace, "prefill"))
    assert_adds_up(prompt)
    # The embedding is put for all three rows, and what follows the last attention for one.
    assert prompt.overlap().bytes == totals.overlap().bytes + 2 * 64 * 4


@pytest.mark.parametrize("source", ["real", "simulated"])
def test_clocks_that_drift_apart_are_aligned(real, source):
    timeline = real.timelines[0] if source == "real" else simulated("ranks=4,sms=8")
    tasks, events = timeline.tasks, timeline.events
    true = np.concatenate([timeline.steps.times] * 2)
    ahead_ns = np.array([0, 7e9, -3e6, 40])[: tasks.ranks]
    drift_ns = np.outer(np.arange(len(true)), np.arange(tasks.ranks)) * 25_000
    skewed = true.copy()
    skewed[..., STAMPS] += (ahead_ns + drift_ns).astype(np.int64)[:, tasks.rank, None]
    errors = aligned(skewed, tasks, events) - true
    assert not errors[..., STARVED].any() and not errors[:, tasks.rank == 0].any()

    def quickest(times, sender, receiver):
        gaps = []
        for exchange in exchanges(timeline):
            receivers = exchange.receivers[tasks.rank[exchange.receivers] == receiver]
            gaps.append(
                times[receivers, READY].max() - times[exchange.senders[sender], ENDED].max()
            )
        return min(gaps)

    for times, error in zip(true, errors, strict=True):
        for rank in range(1, tasks.ranks):
            round_trip_ns = quickest(times, 0, rank) + quickest(times, rank, 0)
            assert abs(error[tasks.rank == rank]).max() <= round_trip_ns / 2 + 1 < 3000


@pytest.mark.parametrize(
    ("shared_gpu", "polls", "speedup", "ready"),
    [
        (False, True, 1, [60, 284, 394]),  # two puts of 32 ns queue, and then fly for 50
        (False, True, 2, [35, 202, 312]),
        (False, False, 1, [60, 384, 494]),
        (False, True, math.inf, [10, 120, 230]),
        (True, True, 1, [10, 120, 230]),
    ],
)
def test_a_put_crosses_the_link(shared_gpu, polls, speedup, ready):
    timeline, profile = on_paper(shared_gpu=shared_gpu), ideal(link_bytes_a_second=1e9)
    timeline = replace(timeline, kind=timeline.kind.model_copy(update={"polls": polls}))
    profile = profile.model_copy(update={"link_latency_ns": 50})
    (times,) = simulate(timeline, profile, 0, Changes(link_speedup=speedup)).times
    assert times[:, READY].tolist() == np.repeat(ready, [4, 2, 2]).tolist()


@pytest.mark.parametrize("shared_gpu", [False, True])
def test_ranks_have_their_own_bandwidth_unless_they_share_a_card(shared_gpu):
    slow = H100.model_copy(update={"bytes_a_second": 1e10, "sms": 16})
    one, two = (
        Totals(simulate_spec(lower(SPEC, SHORT, ranks), slow, shared_gpu=shared_gpu).timelines[0])
        for ranks in (1, 2)
    )
    assert two.step_ns / one.step_ns == pytest.approx(1 if shared_gpu else 0.5, rel=0.03)
    assert two.step_ns == pytest.approx(two.floor_ns, rel=0.03)


def test_what_ifs_keep_or_change_the_ranks():
    oracle = Oracle(totals := Totals(simulate_spec(lower(SPEC, SHORT, 2), H100).timelines[0]))
    assert oracle.before_ns == totals.step_ns and not oracle.ask("ranks=2,sms=132").change_ns
    assert oracle.ask("sms=40").after_ns == Totals(simulated("ranks=2,sms=40")).step_ns
    assert oracle.ask("ranks=1").after_ns == Totals(simulated("")).step_ns
    free, twice, half = (oracle.ask(f"link={value}").change_ns for value in ("free", "2x", "0.5x"))
    assert free < twice < 0 < half
    assert Oracle(Totals(simulated(""))).ask("ranks=4,all_reduce=free").change_ns < 0
    for question, words in {
        "ranks=9": "1 to 8",
        "ranks=3": "3 ranks",
        "link=0x": "link=2x",
    }.items():
        with pytest.raises(InputError, match=words):
            oracle.ask(question)


def test_a_slow_link_is_a_finding():
    totals = Totals(simulated("ranks=2,sms=16,link=0.001x"))
    (found,) = (finding for finding in findings(totals) if finding.kind == "communication")
    assert found.remedy == "link=free" and found.cost_ns > 0.8 * totals.step_ns


def test_a_spec_is_compared_at_the_ranks_of_the_trace(real):
    like = open_subject(SPEC, SHORT, like=real.timelines[0]).timelines[0]
    assert (like.name_sms(), like.manifest.shared_gpu) == ("2 x 66 SMs", True)
    assert open_subject(SPEC, SHORT, ranks=4).timelines[0].name_sms() == "4 x 132 SMs"
    with pytest.raises(InputError, match="this is a trace"):
        open_subject(str(TWO_RANKS), ranks=2)


def test_the_commands_divide_a_spec(cli, tmp_path):
    spec, path = (SPEC, "--set", *SHORT, "--tensor-parallel", 2), tmp_path / "t"
    status, out, _ = cli("simulate", *spec, "--sms", 8, "-o", path)
    assert status == 0 and "SIMULATED" in out and "2 x 8 SMs" in out
    assert "Exchanges, by the op that puts" in cli("report", path, "--by", "exchanges")[1]
    assert cli("graph", *spec, "-o", tmp_path / "g.dot")[0] == 0
    assert "to each peer" in (tmp_path / "g.dot").read_text()
    assert "this is a trace" in cli("view", path, "--tensor-parallel", 2)[2]


def test_a_profile_need_not_describe_its_link():
    older = H100.model_dump(exclude={"link_bytes_a_second", "link_latency_ns", "memory_bytes"})
    assert Profile.model_validate(older) == H100


@in_a_loop
async def test_the_viewer_groups_lanes_by_rank(real):
    async with Viewer(real).run_test(size=(80, 24)) as pilot:
        screen, view = await press(pilot), pilot.app.view
        if os.environ.get("UPDATE_SNAPSHOTS"):
            (SNAPSHOTS / "ranks.txt").write_text(screen, encoding="utf-8")
        assert screen == (SNAPSHOTS / "ranks.txt").read_text(encoding="utf-8")
        assert 66 in view.row_edges
        await pilot.click(view, (60, view.row_edges.tolist().index(66) + 2))
        assert "on SM 0 of rank 1" in await press(pilot)
        assert "% hidden" in await press(pilot, "8")
        screen = await press(pilot, "down enter")
        assert "`all_reduce` of layer" in screen and ", communication " in screen


@in_a_loop
async def test_every_tab_opens_with_more_gpus_than_rows():
    trace = simulate_spec(lower(SPEC, SHORT, 8), H100, what_if="sms=2,link=0.25x")
    async with Viewer(trace).run_test(size=(80, 24)) as pilot:
        assert "GPU 7" in await press(pilot, "c")
        assert "1. Too few jobs" in await press(pilot, "2")  # the plan has one of a rank's two SMs
        assert "≈" in str(pilot.app.main.query_one("#states").content)
        assert "comm." in await press(pilot, "3 4 5")
        assert "link=free" in await press(pilot, "7")
        await pilot.resize_terminal(80, 16)
        assert "GPU 7" not in (screen := await press(pilot, "1")) and "-7 " in screen
