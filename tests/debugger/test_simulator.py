"""The simulator's mechanics. benchmarks/simulator.py holds it to real runs."""

import pytest

from mpkspec import InputError
from mpkspec.ir.layout import TILE_BYTES
from mpkspec.lower.pipeline import lower
from mpkspec.tools.what_if import Oracle, simulate_spec
from mpkspec.trace.format import ENDED, READY, STARVED
from mpkspec.trace.loading.consistency import inconsistency
from mpkspec.trace.profile import CoreCost, load_profile
from mpkspec.trace.simulator import Changes, simulate
from mpkspec.trace.totals import Totals
from tests.debugger.small import small_trace
from tests.shapes import UNUSUAL

H100 = load_profile("h100")


def ideal(**figures):
    """Tasks of 100 ns and hand-offs of 10, with memory that is never the limit."""
    plain = {"latency_ns": 1, "bytes_a_second": 1e18, "handoff_ns": 10, "handoff_queues": 0}
    plain["counter_ns"] = 0
    return H100.model_copy(update={**plain, "cores": {"matmul": CoreCost(task_ns=100)}, **figures})


@pytest.mark.parametrize(
    ("changes", "ready", "ended"),
    [
        (Changes(), [10, 10, 120, 120, 230], [110, 110, 220, 220, 330]),
        (Changes(free_handoffs=True), [0, 0, 100, 100, 200], [100, 100, 200, 200, 300]),
        (Changes(speedups={"a": 2, "b": 4}), [10, 10, 70, 70, 180], [60, 60, 95, 170, 280]),
        (Changes(free_ops=frozenset("a")), [10, 10, 20, 20, 130], [10, 10, 120, 120, 230]),
        (Changes(delays_ns={0: 7}), [10, 10, 127, 120, 237], [117, 110, 227, 220, 337]),
    ],
)
def test_a_small_schedule(changes, ready, ended):
    (times,) = simulate(small_trace().timelines[0], ideal(), 0, changes).times
    assert (times[:, READY].tolist(), times[:, ENDED].tolist()) == (ready, ended)
    assert not times[:, STARVED].any()


def test_slow_memory_sets_the_pace():
    """Every SM's loader is busy all the time, so the step is its bytes over the bandwidth."""
    profile = H100.model_copy(update={"bytes_a_second": 1e10})
    totals = Totals(simulate_spec(lower("llama-3.2-1b"), profile).timelines[0])
    assert 0.97 < totals.step_ns / totals.floor_ns < 1.03


def test_one_sm_is_bound_by_its_tiles_in_flight():
    """Attention's heads, one after another, would outlast their tiles."""
    (timeline,) = simulate_spec(
        lower("llama-3.2-1b"), H100, what_if="sms=1,attention=free"
    ).timelines
    totals = Totals(timeline)
    assert totals.step_ns == pytest.approx(
        totals.bytes.sum() / (timeline.kind.tiles_in_flight * TILE_BYTES) * H100.latency_ns,
        rel=0.02,
    )


@pytest.mark.parametrize("sms", [1, 7, 300])
def test_a_simulation_is_a_valid_trace_that_says_what_it_is(sms):
    trace = simulate_spec(lower(UNUSUAL), H100, 0, f"sms={sms}")
    assert inconsistency(trace) is None and trace.manifest.provenance.startswith("SIMULATED")


def test_the_demo_is_predicted_from_its_own_schedule_and_sources(demo):
    totals = Totals(demo.timelines[0])
    oracle = Oracle(totals)
    assert oracle.before_ns == pytest.approx(totals.step_ns, rel=0.1)
    assert oracle.ask("logits=2x").change_ns == pytest.approx(-totals.folds[7].cost_ns / 2, rel=0.2)
    assert oracle.ask("sms=66").change_ns > 100_000 and oracle.ask("sms=132").change_ns == 0


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ("atention=2x", "`attention`"),
        ("attention=0x", "OP=2x"),
        ("sms=0", "from 1"),
        ("fast", "OP=2x"),
        ("", "empty"),
        ("up_proj=2x", "fused into"),
    ],
)
def test_bad_questions(demo, question, words):
    with pytest.raises(InputError, match=words):
        Oracle(Totals(demo.timelines[0])).ask(question)


def test_a_question_builds_on_the_profile_and_the_changes_of_its_trace():
    lowered, slow = (
        lower("smollm2-135m"),
        H100.model_copy(update={"device": "Slow", "handoff_ns": 9000}),
    )
    before, after = (
        Totals(simulate_spec(lowered, slow, what_if=f"attention={times}x").timelines[0])
        for times in (4, 8)
    )
    answer = Oracle(before).ask("attention=2x")
    assert (answer.before_ns, answer.after_ns, before.floor_ns) == (
        before.step_ns,
        after.step_ns,
        None,
    )
