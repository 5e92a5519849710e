"""The ledger, on paper, on planted problems and on traces from an H100."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mpkspec import InputError
from mpkspec.ir.layout import MAX_SEQUENCES, TILE_BYTES
from mpkspec.lower.pipeline import lower
from mpkspec.tools.report import make_report
from mpkspec.tools.subjects import DEMO
from mpkspec.tools.what_if.oracle import Oracle
from mpkspec.tools.what_if.simulate import simulate_spec
from mpkspec.tools.what_if.steps import Batch
from mpkspec.trace.analysis.differences import differences
from mpkspec.trace.analysis.selection import choose_timeline
from mpkspec.trace.file import load_trace
from mpkspec.trace.findings import findings
from mpkspec.trace.format import STAMPS
from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.ledger.advice import advice, advice_on_the_floor
from mpkspec.trace.ledger.bound import mean_bound
from mpkspec.trace.ledger.causes import Cause, Entry
from mpkspec.trace.ledger.memory import Bandwidth
from mpkspec.trace.profile import CoreCost, load_profile
from mpkspec.trace.simulator import Changes, simulate
from mpkspec.trace.step import Step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.ledger_tables import by_cause
from mpkspec.trace.views.tables import TABLES
from tests.compatibility.test_traces import ONE_RANK, TWO_RANKS
from tests.compatibility.test_traces_v2 import MIXED
from tests.debugger.conftest import FIRST_DEMO, HANG, LATE_ROUTER, ONE_IN_FLIGHT, SLOW_WORKER
from tests.debugger.small import small_trace

H100 = load_profile("h100")
SHORT = ["num_hidden_layers=3", "vocab_size=8448"]


def on_paper(times, a_tiles=20, core="matmul"):
    """The small trace, in which a tile takes 10 ns to load, and so the two rings hold 20 ns."""
    (timeline,) = small_trace(times).timelines
    a, b, side, end = timeline.manifest.ops
    ops = (
        a.model_copy(update={"unit_bytes": a_tiles * TILE_BYTES // 2}),
        b.model_copy(update={"unit_bytes": 0}),
        side,
        end.model_copy(update={"core": core}),
    )
    figures = {"bytes_a_second": TILE_BYTES * 1e8, "floor_bytes": a_tiles * TILE_BYTES}
    manifest = timeline.manifest.model_copy(update={"ops": ops, **figures})
    return Totals(replace(timeline, manifest=manifest))


def amounts(totals):
    own = ledger(totals).accounts
    return {account.cause.label: round(account.ns, 6) for account in own if round(account.ns, 6)}


def after_a(ended, handoff, starved=0):
    """`a` runs on both SMs. After one hand-off, the other tasks take no time."""
    end = ended + handoff
    rest = [(ended, end, 0, end), (ended, ended, 0, ended), (ended, end, 0, end)]
    return [(0, 0, starved, ended), (0, 0, starved, ended), *rest]


def test_a_wait_that_loading_hides_costs_nothing():
    assert amounts(on_paper(after_a(185, 15))) == {}
    assert amounts(on_paper(after_a(180, 50))) == {"hand-offs": 30}


def test_slow_memory_is_unexplained_and_slow_work_is_compute():
    assert amounts(on_paper(after_a(300, 0, starved=200))) == {"unexplained": 100}
    assert amounts(on_paper(after_a(300, 0))) == {"compute": 100}
    assert amounts(on_paper(after_a(300, 0, starved=60))) == {"compute": 40, "unexplained": 60}


def test_an_op_on_one_sm_has_too_few_jobs_and_a_ragged_one_is_imbalanced():
    a = [(0, 0, 0, 200), (0, 0, 0, 200)]
    lone = [*a, (200, 200, 0, 300), (200, 200, 0, 200), (200, 300, 0, 300)]
    # `side` shares that wave, and ends at once.
    assert amounts(on_paper(lone)) == {"imbalance": 50, "compute": 50}
    last = [*a, (200, 200, 0, 200), (200, 200, 0, 200), (200, 200, 0, 300)]
    assert amounts(on_paper(last)) == {"too few jobs": 50, "compute": 50}
    assert amounts(on_paper(last, core="sample")) == {"sampling": 100}
    assert amounts(on_paper(last, core="plan")) == {"host": 100}


def test_a_step_below_its_floor_has_a_negative_remainder():
    assert amounts(on_paper(after_a(100, 0))) == {"unexplained": -100}


def test_bandwidth_stops_when_the_rings_are_full():
    step = Step(on_paper(after_a(180, 50)).timeline, 0)
    assert Bandwidth(step).shares(np.array([0, 90, 180, 230])) == pytest.approx([1, 1, 0.4])


@pytest.mark.parametrize(
    ("path", "kind", "most_unexplained"),
    [
        (FIRST_DEMO, "decode", 0.1),
        (FIRST_DEMO, "wide", 0.1),
        (DEMO, "decode", 0.1),
        (DEMO, "rows32", 0.1),
        (DEMO, "wide", 0.1),
        (ONE_IN_FLIGHT, "decode", 0.1),
        (ONE_RANK, "decode", 0.1),
        (ONE_RANK, "prefill", 0.1),
        (TWO_RANKS, "decode", 0.3),
    ],
)
def test_a_real_ledger_closes(path, kind, most_unexplained):
    totals = Totals(choose_timeline(load_trace(path), kind))
    lost, bound, manifest = ledger(totals), mean_bound(totals), totals.timeline.manifest
    assert sum(a.ns for a in lost.accounts) == pytest.approx(totals.step_ns - totals.floor_ns)
    assert abs(lost.share(lost.ns(Cause.UNEXPLAINED))) < most_unexplained
    assert totals.floor_ns <= bound.ns < totals.step_ns
    assert bound.by == ("flops" if kind == "wide" else "bytes")
    for table in ("ops", "lines", "layers", "sms"):
        speeds = [row["gb_s"] or 0 for row in TABLES[table](totals).as_json()]
        assert 0 < max(speeds) <= manifest.bytes_a_second / 1e9 * (1 + 1e-9)
    step = Step(totals.timeline, totals.steps[0])
    shares = Bandwidth(step).shares(np.linspace(0, step.length_ns, 400))
    assert shares.min() >= 0 and shares.max() <= 1 + 1e-9
    assert shares.mean() == pytest.approx(totals.floor_ns / step.length_ns, abs=0.02)
    assert all(" try " in f" {finding.advice.text.lower()}" for finding in findings(totals))


def test_steps_without_a_floor_have_no_ledger():
    for path in (MIXED, HANG):
        totals = Totals(choose_timeline(load_trace(path)))
        assert ledger(totals) is mean_bound(totals) is None


def test_steps_of_many_rows_pay_for_flops_padding_and_rereads():
    timeline = choose_timeline(load_trace(MIXED), "prefill")
    # The CPU's times, as if they were those of a card with such a peak and such memory.
    card = H100.model_copy(update={"device": timeline.manifest.device, "flops_a_second": 1e8})
    figures = {"bytes_a_second": 1e11, "profile": card.model_dump()}
    timeline = replace(timeline, manifest=timeline.manifest.model_copy(update=figures))
    step = timeline.shown[-1]
    totals = Totals(timeline, [step])
    flops_ns = timeline.steps.flops[step].sum() / 1e8 * 1e9
    assert mean_bound(totals) == pytest.approx((flops_ns, totals.floor_ns, flops_ns))
    assert ledger(totals).ns(Cause.PEAK_FLOPS) > 0 == ledger(totals).ns(Cause.REREADS)
    times = timeline.steps.times.copy()
    times[..., 2] = (times[..., STAMPS[2]] - times[..., STAMPS[1]]) // 2
    faster = card.model_copy(update={"flops_a_second": 1e11}).model_dump()
    manifest = timeline.manifest.model_copy(update={"profile": faster})
    starved = replace(timeline, manifest=manifest, steps=replace(timeline.steps, times=times))
    lost = ledger(Totals(starved, [step]))
    # These SMs starve for far longer than what they read again could take.
    again = timeline.steps.streamed_bytes[step].sum() - timeline.steps.memory_bytes[step].sum()
    assert 0 < lost.ns(Cause.REREADS) < manifest.read_ns(again) < lost.ns(Cause.UNEXPLAINED)
    # Its 10 rows are padded to 16.
    padded = {e.op.name for a in lost.accounts if a.cause == Cause.PADDING for e in a.entries}
    assert "o_proj" in padded


def simulated(spec, what_if="", context=256, profile=H100):
    return Totals(simulate_spec(lower(spec, SHORT), profile, context, what_if).timelines[0])


@pytest.mark.parametrize(
    ("spec", "planted", "context", "cause", "to_try"),
    [
        ("qwen3-0.6b", "handoff=counters", 256, Cause.HANDOFFS, "handoff=data"),
        ("qwen3-8b", "tiles_in_flight=1", 256, Cause.LATENCY, "tiles_in_flight=4"),
        ("qwen3-8b", "schedule.ring_tiles=3", 256, Cause.HANDOFFS, "ring_tiles=12"),
        ("llama-3.2-1b", "long_from=99999", 16000, Cause.TOO_FEW_JOBS, "long_from=16000"),
        ("qwen3-30b-a3b", "", 256, Cause.UNCHOSEN_EXPERT, None),
    ],
)
def test_a_planted_problem_is_the_first_finding(spec, planted, context, cause, to_try):
    totals = simulated(spec, planted, context)
    first, *_ = findings(totals)
    assert (first.cause, first.advice.what_if) == (cause, to_try)
    assert not to_try or Oracle(totals).ask(to_try).change_ns < -first.cost_ns / 4


def test_a_delay_is_charged_to_its_task_less_what_loading_hides():
    before = simulated("qwen3-8b")
    timeline = before.timeline
    task = timeline.tasks.of_op(timeline.manifest.op_names.index("o_proj")).start
    steps = simulate(timeline, H100, 256, Changes(delays_ns={task: 60_000}))
    after = Totals(replace(timeline, steps=steps))
    slow, *_ = ledger(after).accounts
    assert (slow.cause, slow.entries[0].task) == (Cause.SLOW_TASK, task)
    assert slow.ns == pytest.approx(after.step_ns - before.step_ns, rel=0.15)


def test_only_a_quantised_matmul_pays_for_decoding():
    slow = CoreCost(task_ns=400, tile_ns=1500)
    profile = H100.model_copy(update={"cores": H100.cores | {"matmul": slow}})
    for what_if, cause in (("quantize=fp8", Cause.FORMAT), ("", Cause.COMPUTE)):
        timeline = simulated("llama-3.2-1b", what_if, profile=profile).timeline
        manifest = timeline.manifest.model_copy(update={"profile": H100.model_dump()})
        assert ledger(Totals(replace(timeline, manifest=manifest))).accounts[0].cause == cause


def test_a_format_that_keeps_the_rings_full_pays_for_the_stalls_that_it_exposes():
    """Its SMs only just keep up with memory, so they seldom work for longer than it takes."""
    tile_ns = 0.95 * TILE_BYTES * H100.sms / H100.bytes_a_second * 1e9
    timeline = simulated("qwen3-8b", "quantize=fp8").timeline
    slow = H100.model_copy(
        update={"cores": H100.cores | {"matmul": CoreCost(task_ns=0, tile_ns=tile_ns)}}
    )
    quick, slower = Totals(timeline), simulated("qwen3-8b", "quantize=fp8", profile=slow)
    slower = Totals(replace(slower.timeline, manifest=timeline.manifest))
    more_ns = ledger(slower).ns(Cause.FORMAT) - ledger(quick).ns(Cause.FORMAT)
    assert more_ns > (slower.step_ns - quick.step_ns) / 2 > 0


def test_too_few_tiles_in_flight_on_an_h100_are_not_taken_for_imbalance():
    first, *_ = findings(Totals(choose_timeline(load_trace(ONE_IN_FLIGHT))))
    assert (first.cause, first.advice.what_if) == (Cause.LATENCY, "tiles_in_flight=4")


def test_a_worker_that_was_delayed_by_100_us_on_an_h100_is_the_first_finding():
    totals = Totals(choose_timeline(load_trace(SLOW_WORKER)))
    first, second, _ = findings(totals)
    assert totals.timeline.describe(first.task).startswith("`down_proj` of layer 9, worker 7,")
    assert first.cost_ns == pytest.approx(100_000, rel=0.05) and second.cause != Cause.SLOW_TASK


def test_a_slightly_slow_task_does_not_outrank_a_far_larger_cause():
    found = findings(Totals(choose_timeline(load_trace(LATE_ROUTER))))
    assert [own.cause for own in found] == [Cause.UNCHOSEN_EXPERT, Cause.SLOW_TASK, Cause.HANDOFFS]


@pytest.mark.parametrize(
    ("what_if", "context", "advised"),
    [
        ("", 256, {"quantize:", "draft:"}),
        ("quantize=fp8", 256, {"draft:"}),
        ("", 40_000, {"quantize:", "kv_cache:", "draft:"}),
    ],
)
def test_a_step_near_its_floor_is_told_what_would_lower_that(what_if, context, advised):
    text = advice_on_the_floor(simulated("qwen3-8b", what_if, context)).text
    assert {key for key in ("quantize:", "kv_cache:", "draft:") if key in text} == advised


def test_what_ifs_in_the_spec_s_terms():
    totals = simulated("llama-3.2-1b")
    oracle, floor_ns = Oracle(totals), totals.floor_ns
    assert oracle.ask("quantize=fp8").change_ns == pytest.approx(-0.42 * floor_ns, rel=0.15)
    assert oracle.ask("params.num_hidden_layers=2").change_ns < -floor_ns / 4
    assert oracle.ask("quantize=bf16,attention_parts=null").change_ns == 0
    for question, words in {
        "quantize=fp9": "no format `fp9`",
        "schedule.ring_tile=4": "`ring_tiles`",
        "ring_tiles=99": "less than or equal to 13",
        "handoff=flags": "'data' or 'counters'",
        "params.layers=2": "no param `layers`",
    }.items():
        with pytest.raises(InputError, match=words):
            oracle.ask(question)


def test_a_what_if_s_format_wins_over_the_flag(cli):
    shorter = "--set", "num_hidden_layers=1", "--set", "vocab_size=128"
    asked = "--quantize", "fp8", "--what-if", "quantize=bf16", "--json"
    (answer,) = json.loads(cli("report", "llama-3.2-1b", *shorter, *asked)[1])["what_if"]
    assert answer["simulated_after_us"] > 1.2 * answer["simulated_before_us"]


def test_advice_that_the_simulator_rejects_is_not_given(demo):
    report = make_report(Totals(demo.timelines[0]), (), None)
    assert report.findings[2].advice.what_if == "attention_parts=4"
    assert report.trials[2].change_ns > 0 and "Try `schedule" not in report.finding_texts()[2]


def test_advice_fits_the_step_and_where_it_was_timed():
    full = Totals(choose_timeline(load_trace(DEMO), "prefill"))
    (hand_offs,) = (found for found in findings(full) if found.cause == Cause.HANDOFFS)
    assert full.timeline.steps.rows[-1] == 2048 and "--batch" not in hand_offs.text
    predicted = simulated("qwen3-8b", "tiles_in_flight=4", 256)
    entry = Entry(Cause.UNEXPLAINED, predicted.timeline.op_of(0), 1, 0)
    assert "the simulator's error" in advice(predicted, entry).text
    assert "top-p" not in advice(predicted, replace(entry, cause=Cause.SAMPLING)).text


def test_advice_on_the_largest_batch_of_a_recurrent_model():
    lowered = lower("qwen3.5-9b", ["num_hidden_layers=1", "vocab_size=2048"])
    batches = [Batch.decoding(MAX_SEQUENCES, 8)]
    totals = Totals(simulate_spec(lowered, H100, batches=batches).timelines[0])
    (op,) = (op for op in totals.timeline.manifest.ops if op.core == "recurrence")
    assert "--batch" not in advice(totals, Entry(Cause.HANDOFFS, op, 1, 0)).text
    assert "smaller state" in advice(totals, Entry(Cause.COMPUTE, op, 1, 0)).text


def test_the_ledger_names_no_op_whose_time_rounds_to_nothing():
    totals = simulated("qwen3-30b-a3b", "", 256)
    listed = [row["where"] for row in by_cause(totals).as_json()]
    assert any(listed) and not any(where.endswith(" 0.0") for where in listed)


def test_against_shows_the_edit_and_what_it_cost(cli, spec_file):
    base = "extends: qwen3-0.6b\nparams: {num_hidden_layers: 2}\n"
    old, new = spec_file(base, "a.yaml"), spec_file(base + "schedule: {handoff: counters}\n")
    facts = json.loads(cli("report", new, "--against", old, "--json")[1])
    other, lost_us = facts["against"], facts["step_us"] - facts["floor_us"]
    assert sum(line["us"] for line in facts["ledger"]) == pytest.approx(lost_us)
    assert facts["ledger"][-1]["cause"] == "unexplained" and facts["ledger"][0]["lines"]
    changed = [line for line in other["differences"][2:] if line[0] in "+-"]
    ran_with = ["- ran with handoff: data", "+ ran with handoff: counters"]
    assert changed == ["+schedule: {handoff: counters}", *ran_with]
    assert other["causes"][0]["cause"] == facts["findings"][0]["cause"] == "hand-offs"
    change_us = sum(row["change_us"] for row in other["causes"])
    assert change_us == pytest.approx(facts["step_us"] - other["step_us"])


def test_files_too_long_to_compare_are_only_said_to_differ():
    (ours,) = small_trace().timelines
    long = ours.manifest.sources[0].model_copy(update={"text": "a\n" * 6000})
    other = replace(ours, manifest=ours.manifest.model_copy(update={"sources": (long,)}))
    (line,) = differences(ours, other)
    assert "too long to compare" in line and not differences(ours, ours)
